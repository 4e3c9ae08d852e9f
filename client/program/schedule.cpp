// Nodes are grouped into levels, and each runs at the earliest level that its operands allow. A level has the program's
// built-in steps and then one segment. A value that depends only on weights and shapes is not passed between segments:
// each segment that uses it recomputes it, so it can be folded.
#include "client/program/schedule.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace sol::program {
namespace {

using Origin = Segment::Origin;

// An integer constant with at most this many elements is part of the model's structure, and not a weight.
constexpr int64_t kMostOpenElements = 1;

enum class Kind : uint8_t {
  Static,  // The plugin can know it, from shapes and small constants.
  Weights,
  Data,
};

struct Facts {
  Origin origin = Origin::Computed;
  Kind kind = Kind::Data;
  const Node* maker = nullptr;  // The operator that makes it. Null for inputs and built-in steps' results.
  int order = 0;                // The maker's position in the program.
  bool isOpen = false;
};

class Scheduler {
 public:
  Scheduler(const Program& program, const std::vector<size_t>& live, Schedule& result)
      : facts_(program.values), result_(result) {
    for (const Port& port : program.inputs)
      facts_[port.id] = port.parameter ? Facts{Origin::Parameter, Kind::Weights} : Facts{Origin::Argument};
    for (const Stored& stored : program.stored) {
      const int64_t count = stored.array.count();
      facts_[stored.id] = {.origin = Origin::Constant,
                           .kind = count <= kMostKnownElements ? Kind::Static : Kind::Weights,
                           .isOpen = !isFloat(stored.array.dtype) && count <= kMostOpenElements};
    }
    for (const size_t position : live) facts_[program.stored.at(position).id] = {Origin::Parameter, Kind::Weights};
    result.main = scheduleBlock(program.main);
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
  // The levels at which a block's values become available. Values from outer blocks are available from level 0.
  struct Levels {
    std::map<int, int> inSegment;  // The first level whose segment can read or recompute it.
    std::map<int, int> onHost;     // The first level at which it is in host memory.
    std::vector<std::vector<const Node*>> own;
    std::vector<std::set<int>> goals;

    void reach(int level) {
      own.resize(std::max<size_t>(own.size(), level + 1));
      goals.resize(own.size());
    }
  };

  bool isRepeated(int id) const { return facts_[id].maker != nullptr && facts_[id].kind != Kind::Data; }

  // Makes a value an output of its segment, and returns the first level at which it is in host memory.
  int materialize(int id, Levels& levels) {
    handedOn_.insert(id);
    if (!isRepeated(id)) return levels.onHost[id];
    const int level = levels.inSegment[id];
    levels.reach(level);
    levels.goals[level].insert(id);
    return level + 1;
  }

  void placeOwn(const Node& node, Levels& levels) {
    int level = 0;
    for (const int id : node.in) level = id < 0 ? level : std::max(level, materialize(id, levels));
    std::set<int> uses;
    for (const Node::Block& inner : node.blocks) addUses(inner.nodes, inner.out, uses);
    for (const int id : uses) level = levels.onHost.contains(id) ? std::max(level, levels.onHost[id]) : level;
    levels.reach(level);
    levels.own[level].push_back(&node);
    for (const int id : node.out) levels.inSegment[id] = levels.onHost[id] = level;
  }

  void placeOperator(const Node& node, Levels& levels) {
    int level = 0;
    int sources = 0;  // The first level at which all of its sources are in host memory.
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

  Block scheduleBlock(const Node::Block& block) {
    Levels levels;
    for (const Node& node : block.nodes) {
      if (node.isOwn()) {
        placeOwn(node, levels);
      } else {
        placeOperator(node, levels);
      }
    }
    for (const int id : block.out) materialize(id, levels);
    Block scheduled{&block};
    for (size_t level = 0; level < levels.own.size(); ++level) {
      for (const Node* node : levels.own[level]) scheduled.steps.emplace_back(stepOf(*node));
      if (levels.goals[level].empty()) continue;
      scheduled.steps.emplace_back(result_.segments.size());
      result_.segments.push_back(segmentOf(levels.goals[level]));
      goals_.push_back(levels.goals[level]);
    }
    return scheduled;
  }

  Block::OwnStep stepOf(const Node& node) {
    Block::OwnStep step{&node};
    const auto attributes = nlohmann::json::parse(node.attributes);
    for (const auto& [name, value] : attributes.items()) {
      if (value.is_number_integer()) step.numbers[name] = value;
    }
    if (const auto dtype = dtypeNamed(attributes.value("dtype", ""))) {
      std::vector<int64_t> shape = attributes.value("shape", std::vector<int64_t>());
      shape.insert(shape.begin(), 0);
      step.blank = Array::blank(*dtype, shape);
    }
    for (const Node::Block& inner : node.blocks) step.blocks.push_back(scheduleBlock(inner));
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

Schedule::Schedule(const Program& program, const std::vector<size_t>& live) {
  const Scheduler scheduler(program, live, *this);
}

}  // namespace sol::program
