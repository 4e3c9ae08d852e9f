#include "daemon/worker/outline.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ir/core/text.h"
#include "support/crypto/digest.h"
#include "support/text/text.h"

namespace sol::worker {
namespace {

using Lines = std::vector<std::string>;

constexpr size_t kShownOfEachKind = 3;

// One tensor's dtype, shape, layout and gradient.
using Traits = std::array<std::string, 4>;

struct Group {
  std::string_view name;
  std::vector<Traits> tensors;
};

std::array<Group, 3> groupsOf(const ir::Graph& graph) {
  const auto traits = [&](const ir::Port& port) {
    const ir::Type& type = graph[port.node].type;
    return Traits{
        std::string(longNameOf(type.dtype)), textOf(type.shape),
        std::ranges::is_sorted(port.order) ? "row-major" : fmt::format("order [{}]", fmt::join(port.order, ", ")),
        port.differentiable ? "gradient" : "no gradient"};
  };
  std::array<Group, 3> groups{{{"input"}, {"parameter"}, {"output"}}};
  for (const ir::Port& port : graph.inputs()) groups[port.parameter ? 1 : 0].tensors.push_back(traits(port));
  for (const ir::Port& port : graph.outputs()) groups[2].tensors.push_back(traits(port));
  return groups;
}

std::vector<std::string_view> workOf(const ir::Graph& graph) {
  std::vector<std::string_view> names;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Family family = graph[id].family();
    const bool works = family != ir::Family::Leaf && family != ir::Family::View && family != ir::Family::Result;
    if (works) names.push_back(infoOf(graph[id].op).name);
  }
  return names;
}

void addFirstFew(Lines& lines, Lines found, std::string_view kind) {
  const size_t more = std::max(found.size(), kShownOfEachKind) - kShownOfEachKind;
  found.resize(found.size() - more);
  if (more > 0) found.push_back(fmt::format("{} more {}{}", more, kind, more == 1 ? "" : "s"));
  lines.insert(lines.end(), found.begin(), found.end());
}

void compareGroups(Lines& lines, const Group& before, const Group& after) {
  if (before.tensors.size() != after.tensors.size()) {
    lines.push_back(fmt::format("number of {}s: {} → {}", before.name, before.tensors.size(), after.tensors.size()));
  }
  Lines found;
  for (size_t i = 0; i < std::min(before.tensors.size(), after.tensors.size()); ++i) {
    Lines changes;
    for (size_t trait = 0; trait < Traits().size(); ++trait) {
      const std::string& was = before.tensors[i][trait];
      if (was != after.tensors[i][trait]) changes.push_back(fmt::format("{} → {}", was, after.tensors[i][trait]));
    }
    if (!changes.empty()) found.push_back(fmt::format("{} {}: {}", before.name, i, fmt::join(changes, ", ")));
  }
  addFirstFew(lines, std::move(found), before.name);
}

void compareOperators(Lines& lines, const ir::Graph& before, const ir::Graph& after) {
  std::map<std::string_view, std::pair<int, int>> counts;
  for (const std::string_view name : workOf(before)) ++counts[name].first;
  for (const std::string_view name : workOf(after)) ++counts[name].second;
  Lines found;
  for (const auto& [name, count] : counts) {
    if (count.first != count.second) found.push_back(fmt::format("{} nodes: {} → {}", name, count.first, count.second));
  }
  addFirstFew(lines, std::move(found), "operator");
}

// The first line at which two graphs' texts differ, such as a constant or an assumption about a size.
std::string firstOtherLine(const std::string& before, const std::string& after) {
  const size_t same = std::ranges::mismatch(before, after).in1 - before.begin();
  const size_t start = same == 0 ? 0 : before.rfind('\n', same - 1) + 1;
  const auto line = [&](const std::string& text) {
    return clipped(text.substr(start, text.find('\n', start) - start), 100);
  };
  return fmt::format("`{}` → `{}`", line(before), line(after));
}

}  // namespace

Lines portLines(const ir::Graph& graph, const std::vector<ir::Port>& ports) {
  Lines lines;
  for (const ir::Port& port : ports) {
    const ir::Type& type = graph[port.node].type;
    if (!port.parameter) lines.push_back(fmt::format("dtype={}, shape={}", nameOf(type.dtype), textOf(type.shape)));
  }
  return lines;
}

std::string operatorsOf(const ir::Graph& kernel) {
  const auto names = workOf(kernel);
  return names.empty() ? "copy" : fmt::format("{}", fmt::join(names, " "));
}

std::string sketchOf(const ir::Graph& network) {
  auto operators = workOf(network);
  std::erase(operators, infoOf(ir::Op::Cast).name);
  Lines parts(2, fmt::format("{}", fmt::join(operators, " ")));  // The operators count twice.
  for (const Group& group : groupsOf(network)) {
    std::string shapes;
    std::string others;
    for (const Traits& traits : group.tensors) {
      shapes += traits[1];
      others += traits[0] + traits[2] + traits[3];
    }
    parts.insert(parts.end(), {shapes, shapes + others});
  }
  std::string sketch = std::to_string(network.size());
  for (const std::string& part : parts) sketch += " " + abbreviated(digest(part));
  return sketch;
}

Lines differences(const ir::Graph& before, const ir::Graph& after) {
  Lines lines;
  const auto was = groupsOf(before);
  const auto is = groupsOf(after);
  for (size_t i = 0; i < was.size(); ++i) compareGroups(lines, was[i], is[i]);
  compareOperators(lines, before, after);
  if (lines.empty()) lines.push_back(firstOtherLine(toText(before), toText(after)));
  return lines;
}

}  // namespace sol::worker
