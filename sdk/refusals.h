// Lists of refused nodes, in the messages that carry them from a framework's plugin to the client.
#pragma once

#include <algorithm>

#include "sdk/schemas/graph.capnp.h"
#include "sdk/wire.h"

namespace sol {

// A plugin may stop looking once it has this many.
inline constexpr size_t kMostRefusals = 1024;

// `message` is the builder of any struct with the field `refusals`.
template <class Builder>
void writeRefusals(Builder message, std::span<const Refusal> refusals) {
  if (refusals.empty()) return;
  auto list = message.initRefusals(refusals.size());
  for (unsigned i = 0; i < list.size(); ++i) {
    list[i].setNode(refusals[i].node);
    list[i].setStatus(refusals[i].status);
    list[i].setSubject(refusals[i].subject);
    list[i].setReason(refusals[i].reason);
  }
}

// Truncates the list and its strings, because a plugin's output may be of any length.
inline std::vector<Refusal> readRefusals(capnp::List<wire::Refusal>::Reader list) {
  constexpr size_t kLongestText = 2048;
  std::vector<Refusal> refusals;
  for (unsigned i = 0; i < std::min<size_t>(list.size(), kMostRefusals); ++i) {
    refusals.push_back({list[i].getNode(),
                        static_cast<SolStatus>(std::clamp<uint32_t>(list[i].getStatus(), SOL_INVALID, SOL_INTERNAL)),
                        std::string(viewOf(list[i].getSubject()).substr(0, kLongestText)),
                        std::string(viewOf(list[i].getReason()).substr(0, kLongestText))});
  }
  return refusals;
}

// What a plugin's `parse` answers in place of a network.
inline std::string refusedGraph(std::span<const Refusal> refusals) {
  return encode<wire::Graph>([&](auto out) { writeRefusals(out, refusals); });
}

}  // namespace sol
