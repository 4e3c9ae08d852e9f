#include "client/flow/parts.h"

#include <algorithm>
#include <set>

#include "sdk/error.h"

namespace sol::flow {
namespace {

void addUses(std::span<const Node> nodes, std::set<int>& used) {
  for (const Node& node : nodes) {
    used.insert(node.in.begin(), node.in.end());
    used.insert(node.kept.begin(), node.kept.end());
    for (const Node::Block& block : node.blocks) {
      addUses(block.nodes, used);
      used.insert(block.out.begin(), block.out.end());
    }
  }
}

std::vector<int> valuesAcross(const Flow& flow, size_t cut) {
  const std::span nodes(flow.main.nodes);
  if (cut > nodes.size()) fail(SOL_INVALID, "the flow has only {} nodes", nodes.size());
  std::set<int> used(flow.main.out.begin(), flow.main.out.end());
  addUses(nodes.subspan(cut), used);
  std::vector<int> across;
  for (const Node& node : nodes.first(cut))
    std::ranges::copy_if(node.out, std::back_inserter(across), [&](int id) { return id >= 0 && used.contains(id); });
  return across;
}

}  // namespace

std::optional<std::vector<std::string>> namesAcross(const Flow& flow, size_t cut) {
  std::vector<std::string> names;
  for (const int id : valuesAcross(flow, cut)) {
    const auto found = flow.names.find(id);
    if (found == flow.names.end()) return std::nullopt;
    names.push_back(found->second);
  }
  return names;
}

std::shared_ptr<Flow> partOf(const Flow& flow, size_t from, size_t to, const std::vector<DType>& dtypes) {
  const std::vector<int> given = valuesAcross(flow, from);
  if (from > to || given.size() != dtypes.size()) fail(SOL_INVALID, "that is no part of the flow");
  auto part = std::make_shared<Flow>();
  part->framework = flow.framework;
  part->name = flow.name;
  part->inputs = flow.inputs;
  part->stored = flow.stored;
  part->values = flow.values;
  for (size_t i = 0; i < given.size(); ++i) part->inputs.push_back({given[i], "", dtypes[i]});
  part->main.out = valuesAcross(flow, to);
  part->outputs.resize(part->main.out.size());
  const std::span nodes = std::span(flow.main.nodes).subspan(from, to - from);
  part->main.nodes.assign(nodes.begin(), nodes.end());
  return part;
}

}  // namespace sol::flow
