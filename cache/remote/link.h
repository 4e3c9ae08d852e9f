#pragma once

#include <optional>
#include <vector>

#include "cache/remote/stream.h"

struct redisReader;

namespace sol::cache {

// One connection to Redis or Valkey, for one thread at a time. It cannot be used after a failure.
class Link {
 public:
  using Command = std::vector<std::string>;

  struct Answer {
    std::optional<std::string> value;  // Nothing for nil, and for an error.
    std::string error;                 // The error's prefix, such as OOM.
  };

  // Logs in, and selects the database.
  Link(const Address& address, Deadline deadline);

  // Pipelines the commands in one round trip. None of them may answer with an array.
  std::vector<Answer> exchange(const std::vector<Command>& commands, Deadline deadline);

 private:
  Stream stream_;
  std::shared_ptr<redisReader> reader_;
};

// What an Answer's error means, for people.
std::string meaningOf(const std::string& error);

}  // namespace sol::cache
