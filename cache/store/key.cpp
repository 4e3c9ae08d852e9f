#include "cache/store/key.h"

#include <fmt/format.h>

#include "support/crypto/digest.h"

namespace sol::cache {
namespace {

Key targeted(Kind kind, Fields fields, const Target& target) {
  fields.emplace_back("target", target.device + ":" + target.architecture);
  fields.emplace_back("threads", std::to_string(target.threads));
  if (kind != Kind::Tuning) fields.emplace_back("compiler", target.compilerBuild);
  // A tuning key has the device's model, which implies the extensions.
  if (kind != Kind::Tuning && !target.extensions.empty()) fields.emplace_back("extensions", target.extensions);
  if (!target.options.empty()) fields.emplace_back("compiler_options", target.options);
  return {kind, std::move(fields)};
}

}  // namespace

std::string valueOf(const Fields& fields, std::string_view label) {
  for (const auto& [each, value] : fields) {
    if (each == label) return value;
  }
  return "";
}

Key::Key(Kind kind, Fields fields) : kind_(kind), fields_(std::move(fields)) {
  // Length prefixes keep two different lists of fields from giving the same text.
  std::string text(1, static_cast<char>(kind));
  for (const auto& [label, value] : fields_)
    text += fmt::format("{}:{}{}:{}", label.size(), label, value.size(), value);
  hash_ = digest(text);
}

Key requestKey(std::string_view model, std::string_view parserBuild) {
  return {Kind::Request, {{"model", digest(model)}, {"parser", std::string(parserBuild)}}};
}

Key networkKey(std::string_view networkHash) { return {Kind::Network, {{"network", std::string(networkHash)}}}; }

Key planKey(std::string_view networkHash, const Target& target, std::string_view options, Fields spelt) {
  spelt.insert(spelt.begin(), {{"network", std::string(networkHash)}, {"options", digest(options)}});
  return targeted(Kind::Plan, std::move(spelt), target);
}

Key kernelKey(std::string_view kernelHash, std::string_view schedule, const Target& target) {
  return targeted(Kind::Kernel,
                  {{"kernel", std::string(kernelHash)},
                   {"schedule", std::string(schedule)},
                   {"determinism", std::to_string(target.determinism)}},
                  target);
}

Key tuningKey(std::string_view problem, const Target& target) {
  return targeted(Kind::Tuning,
                  {{"problem", std::string(problem)},
                   {"model", target.model},
                   {"schedules", std::to_string(target.scheduleVersion)}},
                  target);
}

}  // namespace sol::cache
