#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace sol::cache {

// The kind of a cache entry. Its letter is the first character of the entry's id.
enum class Kind : char { Request = 'r', Network = 'n', Plan = 'p', Kernel = 'k', Tuning = 't' };

inline constexpr std::array<std::pair<Kind, std::string_view>, 5> kKinds{{{Kind::Request, "requests"},
                                                                          {Kind::Network, "networks"},
                                                                          {Kind::Plan, "plans"},
                                                                          {Kind::Kernel, "kernels"},
                                                                          {Kind::Tuning, "tuning_records"}}};

using Fields = std::vector<std::pair<std::string, std::string>>;

// Empty if there is no such field.
std::string valueOf(const Fields& fields, std::string_view label);

// A cache key: the hash of a list of labelled fields. The store keeps the fields too, so an entry can describe itself.
class Key {
 public:
  Key(Kind kind, Fields fields);

  Kind kind() const { return kind_; }
  const Fields& fields() const { return fields_; }
  const std::string& hash() const { return hash_; }
  // Its entry's name in the store.
  std::string id() const { return static_cast<char>(kind_) + hash_; }

 private:
  Kind kind_;
  Fields fields_;
  std::string hash_;
};

// What code is generated for, and by which build.
struct Target {
  std::string device;
  std::string architecture;
  std::string model;
  unsigned threads;
  unsigned scheduleVersion;
  std::string compilerBuild;
  std::string extensions;
  unsigned determinism = 0;
  std::string options;  // For the compiler.
};

// Its value is the network's hash.
Key requestKey(std::string_view model, std::string_view parserBuild);
// Its value is the graph.
Key networkKey(std::string_view networkHash);
// Its value is an Executable. `options` is a CompileOptions message in canonical form. `spelt` repeats some of the
// options in readable form, for reports.
Key planKey(std::string_view networkHash, const Target& target, std::string_view options, Fields spelt = {});
// Its value is a KernelObject.
Key kernelKey(std::string_view kernelHash, std::string_view schedule, const Target& target);
// Its value is a tuning record. It names no build, so it outlives an upgrade.
Key tuningKey(std::string_view problem, const Target& target);

}  // namespace sol::cache
