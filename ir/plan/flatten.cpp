#include "ir/plan/flatten.h"

#include <algorithm>
#include <cstring>

#include "ir/core/size_table.h"

namespace sol::ir {
namespace {

class Writer {
 public:
  explicit Writer(const Plan& plan) : plan_(plan) {}

  std::string write() {
    SolPlan head{.format = SOL_PLAN_FORMAT, .assumptions = putRows(plan_.assumptions)};
    for (const Step& step : plan_.steps)
      head.most_arguments = std::max<int32_t>({head.most_arguments, count(step.buffers), count(step.sizes)});
    head.buffers = put(mapped(plan_.buffers, [&](const Buffer& buffer) {
      return SolBuffer{static_cast<int32_t>(buffer.type.dtype),
                       buffer.parameter,
                       buffer.texture,
                       row(buffer.offset),
                       putRows(buffer.type.shape),
                       put<int>(buffer.order),
                       buffer.alias};
    }));
    head.textures = put(mapped(plan_.textures, [&](const Texture& texture) {
      return SolTexture{static_cast<int32_t>(texture.dtype), row(texture.width), row(texture.height)};
    }));

    Stage prepacking{axesBetween(0, plan_.inputs)};
    for (int step = 0; step < plan_.prepacking; ++step) prepacking.outputs.push_back(plan_.steps[step].buffers.back());
    head.prepacking = stageOf(prepacking, plan_.prepacking);
    std::vector<Stage> stages{{.inputs = prepacking.inputs,
                               .outputs = axesBetween(plan_.inputs, plan_.inputs + plan_.outputs),
                               .firstStep = plan_.prepacking,
                               .arenaBytes = plan_.arenaBytes}};
    stages.insert(stages.end(), plan_.backward.begin(), plan_.backward.end());
    head.stages = put(mapped(stages, [&](const Stage& stage) {
      return stageOf(stage, &stage == &stages.back() ? count(plan_.steps) : (&stage + 1)->firstStep);
    }));

    std::map<int32_t, int64_t> multiples;
    head.symbols = put(symbols(multiples));
    std::vector<SolSize> rows = mapped(sizes_.steps(), [](const SizeTable::Step& step) {
      return SolSize{static_cast<int64_t>(std::get<0>(step)), std::get<1>(step), std::get<2>(step)};
    });
    for (const auto& [symbolRow, multiple] : multiples) rows[symbolRow].b = multiple == 1 ? 0 : multiple;
    head.sizes = put(rows);
    std::memcpy(bytes_.data(), &head, sizeof head);
    return std::move(bytes_);
  }

 private:
  template <class Items>
  static int32_t count(const Items& items) {
    return static_cast<int32_t>(items.size());
  }

  template <class Item>
  SolList put(const std::vector<Item>& items) {
    bytes_.resize((bytes_.size() + alignof(Item) - 1) / alignof(Item) * alignof(Item));
    const SolList list{count(bytes_), count(items)};
    if (!items.empty()) bytes_.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item));
    return list;
  }

  int32_t row(const Size& size) { return static_cast<int32_t>(sizes_.row(size)); }
  SolList putRows(const Shape& sizes) { return put(sizes_.rows(sizes)); }

  SolStage stageOf(const Stage& stage, int end) {
    const auto steps = std::span(plan_.steps).first(end).subspan(stage.firstStep);
    std::set<int> touched;
    for (const Step& step : steps) touched.insert(step.buffers.begin(), step.buffers.end());
    const auto stepOf = [&](const Step& step) {
      return SolStep{step.kind,    step.body,          step.kernel,          put(step.buffers), putRows(step.sizes),
                     step.outputs, row(step.elements), row(step.operations), put(step.sampled)};
    };
    const auto givenOf = [](const OutputGradient& given) {
      return SolOutputGradient{given.output, given.buffer, given.presence};
    };
    const auto gradientOf = [&](const Gradient& gradient) {
      return SolGradient{gradient.of, gradient.buffer, put(gradient.sources)};
    };
    return {put(mapped(steps, stepOf)),
            put(stage.inputs),
            put(stage.outputs),
            put<int>({touched.begin(), touched.end()}),
            row(stage.arenaBytes),
            put(mapped(stage.outputGradients, givenOf)),
            put(mapped(stage.gradients, gradientOf))};
  }

  // verifyNetwork() has made sure that a dimension of some input binds each. A dimension that is the symbol itself is
  // preferred. `multiples` gets the factors, by the symbols' rows.
  std::vector<SolSymbol> symbols(std::map<int32_t, int64_t>& multiples) {
    std::vector<SolSymbol> found;
    for (const bool wantsMultiples : {false, true}) {
      for (int input = 0; input < plan_.inputs; ++input) {
        const Shape& shape = plan_.buffers[input].type.shape;
        for (int axis = 0; axis < count(shape); ++axis) {
          const auto binding = bindingBy(shape[axis]);
          if (!binding || (binding->multiple > 1) != wantsMultiples) continue;
          const int32_t symbolRow = row(Size::symbol(binding->symbol));
          if (multiples.emplace(symbolRow, binding->multiple).second) found.push_back({symbolRow, input, axis});
        }
      }
    }
    return found;
  }

  const Plan& plan_;
  SizeTable sizes_;
  std::string bytes_ = std::string(sizeof(SolPlan), '\0');
};

}  // namespace

std::string flattenPlan(const Plan& plan) { return Writer(plan).write(); }

}  // namespace sol::ir
