// A node runs at the first level at which it can. Each level has the flow's own steps and then one segment. What
// follows from weights and shapes alone is not handed on: each segment that uses it works it out again, so it can be
// folded.
#include "client/flow/schedule.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "sdk/error.h"

namespace sol::flow {
namespace {

using Origin = Segment::Origin;

// Integers up to this count are structure, and not weights.
constexpr int64_t kMostOpenElements = 1;

enum class Kind : uint8_t {
  Static,  // The plugin can know it, from shapes and small constants.
  Weights,
  Data,
};

struct Facts {
  Origin origin = Origin::Computed;
  Kind kind = Kind::Data;
  const Node* maker = nullptr;  // Only an operator.
  int order = 0;                // Of that.
  bool isOpen = false;
};

class Scheduler {
 public:
  Scheduler(const Flow& flow, const std::vector<size_t>& live, Schedule& result)
      : facts_(flow.values), result_(result) {
    for (const Port& port : flow.inputs)
      facts_[port.id] = port.parameter ? Facts{Origin::Parameter, Kind::Weights} : Facts{Origin::Argument};
    for (const Stored& stored : flow.stored) {
      const int64_t count = stored.array.count();
      facts_[stored.id] = {.origin = Origin::Constant,
                           .kind = count <= kMostKnownElements ? Kind::Static : Kind::Weights,
                           .isOpen = !isFloat(stored.array.dtype) && count <= kMostOpenElements};
    }
    for (const size_t position : live) facts_[flow.stored.at(position).id] = {Origin::Parameter, Kind::Weights};
    result.main = programOf(flow.main);
    for (size_t i = 0; i < result.segments.size(); ++i) {
      Segment& segment = result.segments[i];
      for (const Node* node : segment.nodes) {
        std::ranges::copy_if(node->out, std::back_inserter(segment.outputs), [&](int id) {
          return id >= 0 && (facts_[id].kind == Kind::Data ? handedOn_.contains(id) : goals_[i].contains(id));
        });
      }
    }
  }

 private:
  // When a block's values are there. Those from outside are there from the start.
  struct Levels {
    std::map<int, int> inSegment;  // From which level's segment on it can be read or worked out.
    std::map<int, int> onHost;     // From which level on it lies in memory.
    std::vector<std::vector<const Node*>> own;
    std::vector<std::set<int>> goals;

    void reach(int level) {
      own.resize(std::max<size_t>(own.size(), level + 1));
      goals.resize(own.size());
    }
  };

  bool isRepeated(int id) const { return facts_[id].maker != nullptr && facts_[id].kind != Kind::Data; }

  // The level from which it lies in memory, where it has to be put.
  int materialize(int id, Levels& levels) {
    handedOn_.insert(id);
    if (!isRepeated(id)) return levels.onHost[id];
    const int level = levels.inSegment[id];
    levels.reach(level);
    levels.goals[level].insert(id);
    return level + 1;
  }

  // Those that it takes from outside, and what a repeated one of them is made of.
  void addUses(const Node::Block& block, std::set<int>& uses) const {
    uses.insert(block.out.begin(), block.out.end());
    for (const Node& node : block.nodes) {
      for (const std::vector<int>* ids : {&node.in, &node.kept}) uses.insert(ids->begin(), ids->end());
      for (const Node::Block& inner : node.blocks) addUses(inner, uses);
    }
  }

  void placeOwn(const Node& node, Levels& levels) {
    int level = 0;
    for (const int id : node.in) level = id < 0 ? level : std::max(level, materialize(id, levels));
    std::set<int> uses;
    for (const Node::Block& inner : node.blocks) addUses(inner, uses);
    for (const int id : uses) level = levels.onHost.contains(id) ? std::max(level, levels.onHost[id]) : level;
    levels.reach(level);
    levels.own[level].push_back(&node);
    for (const int id : node.out) levels.inSegment[id] = levels.onHost[id] = level;
  }

  void placeOperator(const Node& node, Levels& levels) {
    int level = 0;
    int sources = 0;  // The level from which all that it is made of lies in memory.
    Kind kind = node.counting ? Kind::Data : Kind::Static;
    for (const std::vector<int>* ids : {&node.in, &node.kept}) {
      for (const int id : *ids) {
        level = std::max(level, levels.inSegment[id]);
        sources = std::max(sources, levels.onHost[id]);
      }
    }
    for (const int id : node.read) kind = std::max(kind, facts_[id].kind);
    for (const int id : node.needed) {
      if (facts_[id].kind == Kind::Static) continue;
      level = std::max(level, materialize(id, levels));
      kind = Kind::Data;
    }
    levels.reach(level);
    for (const int id : node.out) {
      if (id < 0) continue;
      facts_[id] = {Origin::Computed, kind, &node, ++nodes_};
      levels.inSegment[id] = level;
      levels.onHost[id] = kind == Kind::Data ? level + 1 : sources;
      if (kind == Kind::Data) levels.goals[level].insert(id);
    }
  }

  Program programOf(const Node::Block& block) {
    Levels levels;
    for (const Node& node : block.nodes) node.isOwn() ? placeOwn(node, levels) : placeOperator(node, levels);
    for (const int id : block.out) materialize(id, levels);
    Program program{&block};
    for (size_t level = 0; level < levels.own.size(); ++level) {
      for (const Node* node : levels.own[level]) program.steps.emplace_back(stepOf(*node));
      if (levels.goals[level].empty()) continue;
      program.steps.emplace_back(result_.segments.size());
      result_.segments.push_back(segmentOf(levels.goals[level]));
      goals_.push_back(levels.goals[level]);
    }
    return program;
  }

  Program::OwnStep stepOf(const Node& node) {
    Program::OwnStep step{&node};
    const auto attributes = nlohmann::json::parse(node.attributes);
    for (const auto& [name, value] : attributes.items()) {
      if (value.is_number_integer()) step.numbers[name] = value;
    }
    if (const auto dtype = dtypeNamed(attributes.value("dtype", ""))) {
      std::vector<int64_t> shape = attributes.value("shape", std::vector<int64_t>());
      shape.insert(shape.begin(), 0);
      step.blank = Array::blank(*dtype, shape);
    }
    for (const Node::Block& inner : node.blocks) step.blocks.push_back(programOf(inner));
    return step;
  }

  Segment segmentOf(const std::set<int>& goals) {
    std::map<int, const Node*> nodes;
    std::set<const Node*> seen;
    std::set<int> given;  // Values that the host has read.
    for (std::vector open(goals.begin(), goals.end()); !open.empty();) {
      const Facts& facts = facts_[open.back()];
      open.pop_back();
      if (!seen.insert(facts.maker).second) continue;
      nodes[facts.order] = facts.maker;
      for (const int id : facts.maker->needed) {
        if (facts_[id].kind != Kind::Static) given.insert(id);
      }
      const auto isInside = [&](int id) { return id >= 0 && isRepeated(id) && !given.contains(id); };
      std::ranges::copy_if(facts.maker->in, std::back_inserter(open), isInside);
    }
    Segment segment;
    for (const auto& [order, node] : nodes) segment.nodes.push_back(node);
    const std::set<int> known = knownIn(segment, given);
    std::set<int> present;
    for (const Node* node : segment.nodes) {
      for (const std::vector<int>* ids : {&node->in, &node->kept}) {
        for (const int id : *ids) {
          if (id < 0 || !present.insert(id).second) continue;
          segment.inputs.push_back({id, facts_[id].origin, known.contains(id) || facts_[id].isOpen});
          handedOn_.insert(id);
        }
      }
      std::ranges::copy_if(node->out, std::inserter(present, present.end()),
                           [&](int id) { return !given.contains(id); });
    }
    return segment;
  }

  // Adds the constants that static operands are made of.
  std::set<int> knownIn(const Segment& segment, std::set<int> known) const {
    for (auto node = segment.nodes.rbegin(); node != segment.nodes.rend(); ++node) {
      const auto isStatic = [&](int id) { return id >= 0 && facts_[id].kind == Kind::Static; };
      const bool isFolded =
          std::ranges::any_of((*node)->out, [&](int id) { return isStatic(id) && known.contains(id); });
      for (const std::vector<int>* ids : {isFolded ? &(*node)->read : &(*node)->needed, &(*node)->wanted})
        std::ranges::copy_if(*ids, std::inserter(known, known.end()), isStatic);
    }
    return known;
  }

  std::vector<Facts> facts_;
  std::set<int> handedOn_;
  std::vector<std::set<int>> goals_;  // For each segment.
  int nodes_ = 0;
  Schedule& result_;
};

}  // namespace

Schedule::Schedule(const Flow& flow, const std::vector<size_t>& live) { const Scheduler scheduler(flow, live, *this); }

}  // namespace sol::flow
