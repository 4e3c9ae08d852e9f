#include "cache/remote/link.h"

#include <hiredis/hiredis.h>

#include <algorithm>
#include <array>

#include "support/os/channel.h"
#include "support/text/quantity.h"

namespace sol::cache {
namespace {

constexpr size_t kBufferBytes = 256U << 10U;

constexpr auto kMeanings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"OOM", "it is full; give it more maxmemory, or the maxmemory-policy allkeys-lru"},
    {"NOAUTH", "it wants a password"},
    {"WRONGPASS", "it refuses the user or the password"},
    {"NOPERM", "its ACL forbids a command; a machine that may not write needs remote.read_only"},
    {"READONLY", "it is a replica, which needs remote.read_only"},
    {"DENIED", "it is in protected mode, and has no password"},
    {"LOADING", "it is still loading its data"},
    {"MISCONF", "it cannot save to its disk, and refuses to write"},
    {"MOVED", "it is part of a Redis Cluster, and SOL needs a single server"},
});

// hiredis allocates an array at whatever length the server claims, so this reader rejects arrays.
std::shared_ptr<redisReader> makeReader() {
  std::shared_ptr<redisReader> reader(redisReaderCreate(), redisReaderFree);
  if (!reader) throw std::bad_alloc();
  static redisReplyObjectFunctions functions = [&] {
    redisReplyObjectFunctions own = *reader->fn;
    own.createArray = [](const redisReadTask*, auto) -> void* { return nullptr; };
    return own;
  }();
  reader->fn = &functions;
  return reader;
}

std::string textOf(const Link::Command& command) {
  std::vector<const char*> words;
  std::vector<size_t> sizes;
  for (const std::string& word : command) {
    words.push_back(word.data());
    sizes.push_back(word.size());
  }
  char* text = nullptr;
  const auto size = redisFormatCommandArgv(&text, static_cast<int>(words.size()), words.data(), sizes.data());
  if (size < 0) throw std::bad_alloc();
  const std::unique_ptr<char, void (*)(char*)> owner(text, redisFreeCommand);
  return {text, static_cast<size_t>(size)};
}

// Keeps only an error's prefix, because the rest may quote the command, and so the password.
Link::Answer answerOf(const redisReply& reply) {
  if (reply.type == REDIS_REPLY_NIL) return {};
  if (reply.str == nullptr) return {std::to_string(reply.integer)};
  const std::string_view text(reply.str, reply.len);
  if (reply.type != REDIS_REPLY_ERROR) return {std::string(text)};
  const std::string_view kind =
      text.substr(0, std::min<size_t>(text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ"), 16));
  return {std::nullopt, kind.empty() ? "ERR" : std::string(kind)};
}

}  // namespace

std::string meaningOf(const std::string& error) {
  const auto* known = std::ranges::find(kMeanings, error, [](const auto& row) { return row.first; });
  return known != kMeanings.end() ? std::string(known->second) : fmt::format("it refuses a command ({})", error);
}

Link::Link(const Address& address, Deadline deadline) : stream_(address, deadline), reader_(makeReader()) {
  std::vector<Command> greeting;
  if (!address.user.empty()) greeting.push_back({"AUTH", address.user, address.password});
  if (address.user.empty() && !address.password.empty()) greeting.push_back({"AUTH", address.password});
  if (address.database != 0) greeting.push_back({"SELECT", std::to_string(address.database)});
  for (size_t i = 0; const Answer& answer : exchange(greeting, deadline)) {
    const bool login = greeting[i++].front() == "AUTH";
    if (answer.error.empty()) continue;
    if (answer.error != "ERR") fail(SOL_UNAVAILABLE, "{}", meaningOf(answer.error));
    fail(SOL_UNAVAILABLE, "{}", login ? "it takes no password" : "it has no such database");
  }
}

std::vector<Link::Answer> Link::exchange(const std::vector<Command>& commands, Deadline deadline) {
  std::string request;
  for (const Command& command : commands) request += textOf(command);
  stream_.write(request, deadline);
  std::vector<Answer> answers;
  std::vector<char> buffer(kBufferBytes);
  for (uint64_t received = 0; answers.size() < commands.size();) {
    void* next = nullptr;
    if (redisReaderGetReply(reader_.get(), &next) != REDIS_OK)
      fail(SOL_UNAVAILABLE, "it does not answer as Redis does");
    if (const std::unique_ptr<void, void (*)(void*)> reply(next, freeReplyObject); reply) {
      answers.push_back(answerOf(*static_cast<const redisReply*>(next)));
      // Fails at once, because a server that wants a password hangs up on a long command.
      if (answers.back().error == "NOAUTH") fail(SOL_UNAVAILABLE, "{}", meaningOf("NOAUTH"));
      continue;
    }
    const size_t count = stream_.read(buffer, deadline);
    received += count;
    if (received > kMaxFrameBytes) fail(SOL_UNAVAILABLE, "its answer is past {}", bytesText(kMaxFrameBytes));
    redisReaderFeed(reader_.get(), buffer.data(), count);  // A failure shows in the next reply.
  }
  return answers;
}

}  // namespace sol::cache
