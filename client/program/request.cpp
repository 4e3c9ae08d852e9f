#include "client/program/request.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "sdk/error.h"

namespace sol::program {
namespace {

using Json = nlohmann::json;
using Origin = Segment::Origin;

constexpr int kSegmentVersion = 1;
// A tensor has 16 dimensions at most.
constexpr int64_t kMostVariableElements = 15;
// float32 holds every integer below this.
constexpr double kExactFloats = 1 << 24;

// The element as a size, or 0 if it cannot be one.
int64_t sizeAt(const Array& x, int64_t position) {
  if (!isFloat(x.dtype)) return x.integer(position) < kMaxElements ? std::max<int64_t>(x.integer(position), 0) : 0;
  const double real = x.real(position);
  return !isHalf(x.dtype) && real >= 1 && real < kExactFloats && real == std::round(real) ? std::lround(real) : 0;
}

bool mayVary(const Array& x, int64_t position) {
  return x.dtype != DType::Bool && x.count() <= kMostVariableElements && sizeAt(x, position) != 0;
}

Json realOf(double value) { return std::isfinite(value) ? Json(value) : Json{{"real", std::to_string(value)}}; }

// Writes nodes with their tensors renumbered, so that equal segments give equal requests.
class Renumbering {
 public:
  int of(int id) { return ids_.emplace(id, ids_.size() - 1).first->second; }

  Json of(std::vector<int> list) {
    for (int& id : list) id = of(id);
    return list;
  }

  Json write(const Node& node) {
    Json attributes = Json::parse(node.attributes);
    for (Json& value : attributes) {
      if (value.is_object() && value.contains("id")) value["id"] = of(value["id"].get<int>());
    }
    Json written{{"op", node.op},     {"name", node.name},   {"version", node.version},
                 {"in", of(node.in)}, {"out", of(node.out)}, {"attributes", std::move(attributes)}};
    if (node.counting) written["counting"] = true;
    for (const Node::Block& block : node.blocks) {
      Json nodes = Json::array();
      for (const Node& inner : block.nodes) nodes.push_back(write(inner));
      written["blocks"].push_back({{"in", of(block.in)}, {"nodes", std::move(nodes)}, {"out", of(block.out)}});
    }
    return written;
  }

 private:
  std::map<int, int> ids_{{-1, -1}};
};

}  // namespace

Signature::Signature(const Segment& segment, std::span<const Array> inputs, const Signature* before) {
  std::map<std::pair<int64_t, int64_t>, Label> changes;  // Sizes that have changed alike share a label.
  const auto labelFor = [&](Label then, int64_t old, int64_t now) {
    return then >= 0 || old == now ? then : changes.emplace(std::pair(old, now), freshLabel()).first->second;
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Array& x = inputs[i];
    const auto [id, origin, known] = segment.inputs[i];
    const Array* old =
        before != nullptr && before->examples[i].shape.size() == x.shape.size() ? &before->examples[i] : nullptr;
    std::vector<Label> labels;
    for (size_t axis = 0; axis < x.shape.size(); ++axis) {
      Label label = x.label(axis);
      if (label == kSteady && old != nullptr) label = labelFor(old->label(axis), old->shape[axis], x.shape[axis]);
      labels.push_back(known || (x.shape[axis] == 0 && label >= 0) ? kSteady : label);
    }
    examples.push_back({x.dtype, x.shape, nullptr, std::make_shared<const std::vector<Label>>(labels), x.variable});
    trains = trains || x.variable != 0;
    if (!known) continue;
    if (x.count() > kMostKnownElements)
      fail(SOL_UNSUPPORTED, "a tensor that decides a shape is {}, and past the limit of {} elements", x.text(),
           kMostKnownElements);
    const Contents* earlier =
        old != nullptr && old->shape == x.shape && old->dtype == x.dtype ? &before->contents[contents.size()] : nullptr;
    Contents& own = contents.emplace_back(Contents{i, x.copy()});
    for (int64_t k = 0; k < x.count(); ++k) {
      const Label seen =
          earlier == nullptr ? kSteady : labelFor(earlier->labels[k], sizeAt(earlier->values, k), sizeAt(x, k));
      own.labels.push_back(!mayVary(x, k) ? kSteady : origin == Origin::Computed ? freshLabel() : seen);
    }
  }
}

std::optional<std::vector<Array>> Signature::carriers(std::span<const Array> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if ((inputs[i].variable != 0) != (examples[i].variable != 0)) return std::nullopt;
  }
  std::vector<Array> found;
  for (const auto& [input, values, labels] : contents) {
    const Array& x = inputs[input];
    if (x.dtype != values.dtype || x.shape != values.shape) return std::nullopt;
    std::vector<int64_t> shape;
    const int width = bytesOf(x.dtype);
    for (int64_t k = 0; k < std::ssize(labels); ++k) {
      if (labels[k] >= 0 ? !mayVary(x, k)
                         : std::memcmp(x.data.get() + k * width, values.data.get() + k * width, width) != 0)
        return std::nullopt;
      if (labels[k] >= 0) shape.push_back(sizeAt(x, k));
    }
    if (shape.empty()) continue;
    shape.push_back(0);
    found.push_back({DType::Bool, std::move(shape), x.data});
  }
  return found;
}

PlanRequest Signature::request(const Segment& segment) const {
  PlanRequest result{.outputs = segment.outputs.size(), .isTentative = segment.lowers};
  std::vector<int64_t> symbols;
  std::map<std::pair<Label, int64_t>, size_t> numbers;
  const auto sizeOf = [&](Label label, int64_t size) {
    if (label < 0) return Json(size);
    const auto [entry, added] = numbers.emplace(std::pair(label, size), symbols.size());
    if (added) symbols.push_back(size);
    return Json::array({entry->second});
  };
  Renumbering ids;
  Json inputs = Json::array();
  for (size_t i = 0; i < examples.size(); ++i) {
    const Array& x = examples[i];
    const Origin origin = segment.inputs[i].origin;
    Json& input = inputs.emplace_back(
        Json{{"id", ids.of(segment.inputs[i].id)}, {"dtype", nameOf(x.dtype)}, {"shape", Json::array()}});
    for (size_t axis = 0; axis < x.shape.size(); ++axis) input["shape"].push_back(sizeOf(x.label(axis), x.shape[axis]));
    result.dimensions.insert(result.dimensions.end(), x.shape.begin(), x.shape.end());
    if (x.variable != 0) input["differentiable"] = true;
    if (origin != Origin::Parameter && origin != Origin::Constant) continue;
    input["parameter"] = true;
    result.parameterBytes += x.bytes();
    if (origin == Origin::Constant && !trains) result.frozen.push_back(i);
  }
  for (const auto& [input, values, labels] : contents) {
    Json known = Json::array();
    Json carried = Json::array();
    for (int64_t k = 0; k < values.count(); ++k) {
      if (labels[k] < 0) {
        known.push_back(isFloat(values.dtype) ? realOf(values.real(k)) : Json(values.integer(k)));
        continue;
      }
      known.push_back(sizeOf(labels[k], sizeAt(values, k)));
      carried.push_back(known.back());
      result.dimensions.push_back(sizeAt(values, k));
    }
    inputs[input]["known"] = std::move(known);
    if (carried.empty()) continue;
    carried.push_back(0);
    result.dimensions.push_back(0);
    inputs.push_back({{"dtype", "bool"}, {"shape", std::move(carried)}});
  }
  Json nodes = Json::array();
  for (const Node* node : segment.nodes) nodes.push_back(ids.write(*node));
  Json model{{"version", kSegmentVersion},
             {"symbols", symbols},
             {"inputs", std::move(inputs)},
             {"nodes", std::move(nodes)},
             {"outputs", ids.of(segment.outputs)}};
  for (const auto& [weights, statistics, keepsBits] : segment.calibration)
    model["calibration"].push_back({{"weights", weights}, {"statistics", statistics}, {"keeps_bits", keepsBits}});
  result.model = model.dump();
  return result;
}

}  // namespace sol::program
