#include "client/program/parts.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::program {
namespace {

std::vector<int> valuesAcross(const Program& program, size_t cut) {
  const std::span nodes(program.main.nodes);
  if (cut > nodes.size()) fail(SOL_INVALID, "the program has only {} nodes", nodes.size());
  std::set<int> used;
  addUses(nodes.subspan(cut), program.main.out, used);
  std::vector<int> across;
  for (const Node& node : nodes.first(cut))
    std::ranges::copy_if(node.out, std::back_inserter(across), [&](int id) { return id >= 0 && used.contains(id); });
  return across;
}

}  // namespace

std::optional<std::vector<std::string>> namesAcross(const Program& program, size_t cut) {
  std::vector<std::string> names;
  for (const int id : valuesAcross(program, cut)) {
    const auto found = program.names.find(id);
    if (found == program.names.end()) return std::nullopt;
    names.push_back(found->second);
  }
  return names;
}

std::shared_ptr<Program> partOf(const Program& program, size_t from, size_t to, const std::vector<DType>& dtypes) {
  const std::vector<int> given = valuesAcross(program, from);
  if (from > to || given.size() != dtypes.size()) fail(SOL_INVALID, "that is no part of the program");
  auto part = std::make_shared<Program>();
  part->framework = program.framework;
  part->name = program.name;
  part->inputs = program.inputs;
  part->stored = program.stored;
  part->values = program.values;
  for (size_t i = 0; i < given.size(); ++i) part->inputs.push_back({given[i], "", dtypes[i]});
  part->main.out = valuesAcross(program, to);
  part->outputs.resize(part->main.out.size());
  const std::span nodes = std::span(program.main.nodes).subspan(from, to - from);
  part->main.nodes.assign(nodes.begin(), nodes.end());
  return part;
}

}  // namespace sol::program
