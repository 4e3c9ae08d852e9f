#include "plugins/devices/gpu/format/target.h"

#include "ir/schedule/knobs.h"
#include "support/crypto/checksum.h"

namespace sol::gpu {
namespace {

constexpr auto kKnobs = std::to_array<ir::Knob<Limits>>({{"threads", &Limits::threads, 1024},
                                                         {"shared", &Limits::sharedBytes, 1 << 20},
                                                         {"subgroup", &Limits::subgroup, 128},
                                                         {"vector", &Limits::vector, 16},
                                                         {"float64", &Limits::float64, 1},
                                                         {"m", &Limits::mmaM, 64},
                                                         {"n", &Limits::mmaN, 64},
                                                         {"k", &Limits::mmaK, 64},
                                                         {"processor", &Limits::processor, 1},
                                                         {"bf16", &Limits::mmaBFloat, 1},
                                                         {"k32", &Limits::mmaSingleK, 64},
                                                         {"tf32", &Limits::mmaRounds, 1},
                                                         {"copies", &Limits::copies, 1},
                                                         {"library", &Limits::library, 1},
                                                         {"isa", &Limits::isa, 1 << 16},
                                                         {"dynamic", &Limits::dynamicBytes, 1 << 20}});

}  // namespace

std::string toText(const Limits& limits) { return ir::knobsText<Limits>(limits, kKnobs); }

Limits parseLimits(std::string_view text) { return ir::parseKnobs<Limits>(text, kKnobs); }

std::string shortfall(const Limits& device, const Limits& needs) {
  const auto mma = [](const Limits& of) { return std::array{of.mmaM, of.mmaN, of.mmaK}; };
  if (needs.threads > device.threads) return fmt::format("workgroups of {} threads", needs.threads);
  if (needs.sharedBytes > device.sharedBytes) return fmt::format("{} bytes of shared memory", needs.sharedBytes);
  if (needs.subgroup != 0 && needs.subgroup != device.subgroup) return fmt::format("subgroups of {}", needs.subgroup);
  if (needs.float64 > device.float64) return "float64";
  if (needs.mmaM != 0 && mma(needs) != mma(device))
    return fmt::format("cooperative matrices of {}", fmt::join(mma(needs), " x "));
  return "";
}

std::string architectureOf(const Target& target) {
  constexpr size_t kLongest = 24;
  std::string name;
  for (const char letter : target.model.substr(0, std::min(target.model.find(" ("), kLongest))) {
    const auto lower = static_cast<char>(letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
    const bool plain = (lower >= 'a' && lower <= 'z') || (lower >= '0' && lower <= '9');
    if (plain || (!name.empty() && name.back() != '-')) name += plain ? lower : '-';
  }
  if (!name.empty() && name.back() != '-') name += '-';
  return name + checksum(target.model + toText(target.limits)).substr(0, 8);
}

std::string uuidText(const std::array<uint8_t, 16>& bytes) {
  std::string text = fmt::format("{:02x}", fmt::join(bytes, ""));
  for (const size_t position : {20, 16, 12, 8}) text.insert(position, "-");
  return text;
}

}  // namespace sol::gpu
