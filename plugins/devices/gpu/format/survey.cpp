// Runtime halves go into deployed folders and onto boards, so they link no Cap'n Proto. This is the one message that
// they write, in one segment, by capnproto.org/encoding.html.
#include "plugins/devices/gpu/format/survey.h"

#include <bit>
#include <cstring>
#include <vector>

namespace sol::gpu {
namespace {

// The pointers of a Device, which follow its one word of numbers.
enum Field : uint8_t { kName = 1, kModel, kArchitecture, kUnavailable, kRuns, kExtensions, kUuid, kDeviceWords };
enum class Elements : uint8_t { Bytes = 2, Pointers = 6, Structs = 7 };

constexpr uint64_t structOf(uint64_t offset, uint64_t numbers, uint64_t pointers) {
  return offset << 2U | numbers << 32U | pointers << 48U;
}

class Segment {
 public:
  // Points `from` at a new list of `length` words, and returns the first of them.
  size_t addList(size_t from, Elements kind, uint64_t count, size_t length) {
    const size_t start = words.size();
    words[from] = 1U | (start - from - 1) << 2U | static_cast<uint64_t>(kind) << 32U | count << 35U;
    words.resize(start + length);
    return start;
  }

  void addText(size_t from, std::string_view text) {
    const size_t start = addList(from, Elements::Bytes, text.size() + 1, text.size() / 8 + 1);
    if (!text.empty()) std::memcpy(&words[start], text.data(), text.size());
  }

  // The table of segments, the root, and the root's first pointer.
  std::vector<uint64_t> words{0, structOf(0, 0, 1), 0};
};

}  // namespace

std::string surveyOf(std::string_view name, std::span<const Target> targets, std::span<const float> loads) {
  Segment out;
  const size_t length = targets.size() * kDeviceWords;
  const size_t tag = out.addList(2, Elements::Structs, length, 1 + length);
  out.words[tag] = structOf(targets.size(), 1, kDeviceWords - 1);
  for (size_t i = 0; i < targets.size(); ++i) {
    const Target& target = targets[i];
    const size_t device = tag + 1 + i * kDeviceWords;
    out.addText(device + kName, name);
    out.addText(device + kModel, target.model);
    out.addText(device + kUnavailable, target.unavailable);
    out.addText(device + kUuid, target.uuid);
    if (!target.unavailable.empty()) continue;
    out.addText(device + kArchitecture, target.architecture);
    out.addText(out.addList(device + kRuns, Elements::Pointers, 1, 1), target.architecture);
    out.addText(device + kExtensions, toText(target.limits));
    const uint64_t load = std::bit_cast<uint32_t>(loads.empty() ? 0.0F : loads[i]);
    out.words[device] =
        static_cast<uint64_t>(target.textureWidth) | static_cast<uint64_t>(target.textureHeight) << 16U | load << 32U;
  }
  out.words[0] = (out.words.size() - 1) << 32U;
  return {reinterpret_cast<const char*>(out.words.data()), out.words.size() * sizeof(uint64_t)};
}

}  // namespace sol::gpu
