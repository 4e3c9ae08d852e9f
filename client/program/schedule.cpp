// Nodes are grouped into levels, and each runs at the earliest level that its operands allow. A level has the program's
// built-in steps and then one segment. A value that depends only on weights and shapes is not passed between segments:
// each segment that uses it recomputes it, so it can be folded.
#include "client/program/schedule.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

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
  bool isList = false;
  bool isFromSizes = false;  // It is static, and depends on some tensor's shape.
};

bool makesList(const Node& node) {
  return node.op == "sol.list" || node.op == "sol.reserve" || node.op == "sol.split" || node.op == "sol.set" ||
         node.op == "sol.insert" || node.op == "sol.erase";
}

// Whether one of its attributes names a dtype of floats, as that of a cast does.
bool makesFloats(const Node& node) {
  const auto attributes = nlohmann::json::parse(node.attributes);
  return std::any_of(attributes.begin(), attributes.end(), [](const nlohmann::json& value) {
    return value.is_string() && isFloat(dtypeNamed(value.get<std::string>()).value_or(DType::Bool));
  });
}

// The values that a node reads, with those that its blocks take from outside.
std::vector<int> operandsOf(const Node& node) {
  std::vector<int> operands = node.in;
  operands.insert(operands.end(), node.kept.begin(), node.kept.end());
  for (const Node::Block& block : node.blocks) {
    std::set<int> own(block.in.begin(), block.in.end());
    const auto addOuter = [&](const std::vector<int>& ids) {
      std::ranges::copy_if(ids, std::back_inserter(operands), [&](int id) { return own.insert(id).second; });
    };
    for (const Node& inner : block.nodes) {
      addOuter(operandsOf(inner));
      own.insert(inner.out.begin(), inner.out.end());
    }
    addOuter(block.out);
  }
  std::erase(operands, -1);
  return operands;
}

void addCalibration(const Program& program, Segment& segment) {
  for (const Stored& stored : program.stored) {
    if (stored.statistics < 0) continue;
    const size_t position = std::ranges::find(segment.inputs, stored.id, &Segment::Input::id) - segment.inputs.begin();
    if (position == segment.inputs.size()) continue;
    segment.calibration.push_back({position, segment.inputs.size(), stored.keepsBits});
    segment.inputs.push_back({stored.statistics, Origin::Constant});
  }
}

class Scheduler {
 public:
  Scheduler(const Program& program, const std::vector<size_t>& live, Lowering lowering, SizeFloats floats,
            Schedule& result)
      : facts_(program.values), lowering_(lowering), floats_(floats), result_(result) {
    for (const Port& port : program.inputs)
      facts_[port.id] = port.parameter ? Facts{Origin::Parameter, Kind::Weights} : Facts{Origin::Argument};
    for (const Stored& stored : program.stored) {
      const int64_t count = stored.array.count();
      facts_[stored.id] = {.origin = Origin::Constant,
                           .kind = count <= kMostKnownElements ? Kind::Static : Kind::Weights,
                           .isOpen = !isFloat(stored.array.dtype) && count <= kMostOpenElements};
    }
    for (const size_t position : live) facts_[program.stored.at(position).id] = {Origin::Parameter, Kind::Weights};
    findLists(program.main);
    result.main = scheduleBlock(program.main);
    for (size_t i = 0; i < result.segments.size(); ++i) {
      Segment& segment = result.segments[i];
      for (const Node* node : segment.nodes) {
        std::ranges::copy_if(node->out, std::back_inserter(segment.outputs), [&](int id) {
          return id >= 0 && (facts_[id].kind == Kind::Data ? handedOn_.contains(id) : goals_[i].contains(id));
        });
      }
      addCalibration(program, segment);
      const auto isList = [&](int id) { return facts_[id].isList; };
      result.cutsLists = result.cutsLists || std::ranges::any_of(segment.outputs, isList) ||
                         std::ranges::any_of(segment.inputs, isList, &Segment::Input::id);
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

  void findLists(const Node::Block& block) {
    const auto inherit = [&](const std::vector<int>& ids, std::span<const int> from) {
      for (size_t i = 0; i < std::min(ids.size(), from.size()); ++i)
        facts_[ids[i]].isList = from[i] >= 0 && facts_[from[i]].isList;
    };
    for (const Node& node : block.nodes) {
      if (makesList(node) && !node.out.empty()) facts_[node.out.front()].isList = true;
      for (const Node::Block& inner : node.blocks) {
        const std::span<const int> states = std::span(node.in).subspan(std::min<size_t>(node.in.size(), 1));
        inherit(inner.in, states);
        findLists(inner);
        inherit(node.out, node.op == "sol.while" ? states : inner.out);
      }
    }
  }

  bool isStatic(int id) const { return id >= 0 && facts_[id].kind == Kind::Static; }

  bool readsSizes(const Node& node) const {
    const auto isSizes = [&](int id) {
      return id >= 0 && (facts_[id].isFromSizes || std::ranges::count(node.read, id) == 0);
    };
    return std::ranges::any_of(node.in, isSizes);
  }

  Kind kindOf(const Node& node) const {
    if (floats_ == SizeFloats::Computed && readsSizes(node) && makesFloats(node)) return Kind::Data;
    const bool isData = node.counting || (node.isOwn() && node.op != "sol.length") ||
                        !std::ranges::all_of(node.needed, [&](int id) { return isStatic(id); });
    Kind kind = isData ? Kind::Data : Kind::Static;
    for (const int id : node.read) kind = std::max(kind, facts_[id].kind);
    return kind;
  }

  // Whether nothing in the node's blocks needs the host. It notes the kinds of their values.
  bool needsNoHost(const Node& node) {
    for (const Node::Block& block : node.blocks) {
      for (const Node& inner : block.nodes) {
        if (!needsNoHost(inner) || !std::ranges::all_of(inner.needed, [&](int id) { return isStatic(id); }))
          return false;
        for (const int id : inner.out) {
          if (id < 0) continue;
          facts_[id].kind = kindOf(inner);
          facts_[id].isFromSizes = isStatic(id) && readsSizes(inner);
        }
      }
    }
    return node.op != "sol.key" && !node.isFallback;
  }

  bool isLowered(const Node& node) {
    const auto isWeights = [&](int id) { return facts_[id].kind == Kind::Weights; };
    const bool choosesWeights = node.op == "sol.if" && !node.in.empty() && !isStatic(node.in.front()) &&
                                std::ranges::any_of(operandsOf(node), isWeights);
    if (lowering_ == Lowering::None || (lowering_ == Lowering::Usual && choosesWeights)) return false;
    return needsNoHost(node);
  }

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
    for (const int id : node.out) {
      if (id < 0) continue;
      facts_[id].kind = Kind::Data;
      facts_[id].isFromSizes = false;
      levels.inSegment[id] = levels.onHost[id] = level;
    }
  }

  void placeOperator(const Node& node, Levels& levels) {
    int level = 0;
    int sources = 0;  // The first level at which all of its sources are in host memory.
    const Kind kind = kindOf(node);
    for (const int id : operandsOf(node)) {
      level = std::max(level, levels.inSegment[id]);
      sources = std::max(sources, levels.onHost[id]);
    }
    for (const int id : node.needed) {
      if (!isStatic(id)) level = std::max(level, materialize(id, levels));
    }
    levels.reach(level);
    for (const int id : node.out) {
      if (id < 0) continue;
      facts_[id] = {
          Origin::Computed, kind, &node, ++nodes_, false, facts_[id].isList, kind == Kind::Static && readsSizes(node)};
      levels.inSegment[id] = level;
      levels.onHost[id] = kind == Kind::Data ? level + 1 : sources;
      if (kind == Kind::Data) levels.goals[level].insert(id);
    }
  }

  Block scheduleBlock(const Node::Block& block) {
    Levels levels;
    for (const Node& node : block.nodes) {
      if (node.isOwn() && !isLowered(node)) {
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
      const auto isInside = [&](int id) { return isRepeated(id) && !given.contains(id); };
      std::ranges::copy_if(operandsOf(*facts.maker), std::back_inserter(open), isInside);
    }
    Segment segment;
    for (const auto& [order, node] : nodes) segment.nodes.push_back(node);
    segment.lowers = std::ranges::any_of(segment.nodes, &Node::isOwn);
    std::set<int> known = given;
    for (const Node* node : std::views::reverse(segment.nodes)) addKnown(*node, known);
    std::set<int> present;
    for (const Node* node : segment.nodes) {
      for (const int id : operandsOf(*node)) {
        if (!present.insert(id).second) continue;
        segment.inputs.push_back({id, facts_[id].origin, known.contains(id) || facts_[id].isOpen});
        handedOn_.insert(id);
      }
      std::ranges::copy_if(node->out, std::inserter(present, present.end()),
                           [&](int id) { return !given.contains(id); });
    }
    return segment;
  }

  // Adds the constants that the node's static operands are made of. The nodes that follow it must have been added.
  void addKnown(const Node& node, std::set<int>& known) const {
    for (const Node::Block& block : node.blocks) {
      for (const Node& inner : std::views::reverse(block.nodes)) addKnown(inner, known);
    }
    const bool isFolded = std::ranges::any_of(node.out, [&](int id) { return isStatic(id) && known.contains(id); });
    for (const std::vector<int>* ids : {isFolded ? &node.read : &node.needed, &node.wanted})
      std::ranges::copy_if(*ids, std::inserter(known, known.end()), [&](int id) { return isStatic(id); });
  }

  std::vector<Facts> facts_;
  Lowering lowering_;
  SizeFloats floats_;
  std::set<int> handedOn_;
  std::vector<std::set<int>> goals_;  // For each segment.
  int nodes_ = 0;
  Schedule& result_;
};

}  // namespace

Schedule::Schedule(const Program& program, const std::vector<size_t>& live, Lowering lowering, SizeFloats floats) {
  const Scheduler scheduler(program, live, lowering, floats, *this);
}

}  // namespace sol::program
