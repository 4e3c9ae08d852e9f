#include "client/program/tape.h"

#include "sdk/error.h"

namespace sol::program {

void Tape::Gradients::add(int64_t variable, Array term) {
  if (variable == 0) return;
  if (const auto found = sums_.find(variable); found != sums_.end()) return addTo(found->second, term);
  sums_.emplace(variable, std::move(term));
}

std::optional<Array> Tape::Gradients::take(int64_t variable) {
  if (stops.contains(variable)) return std::nullopt;
  auto entry = sums_.extract(variable);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

void Tape::watchInputs(std::span<Array> inputs) {
  for (Array& x : inputs) {
    if (inputs_.size() < wanted_.size() && wanted_[inputs_.size()]) watch(x);
    inputs_.push_back(x.variable);
  }
}

void Tape::end(std::span<const Array> outputs) {
  for (const Array& x : outputs) outputs_.push_back({x.dtype, x.shape, nullptr, nullptr, x.variable});
}

std::vector<std::optional<Array>> Tape::backward(std::vector<std::optional<Array>> cotangents, bool stays,
                                                 const std::vector<size_t>& stops) {
  if (spent_) fail(SOL_INVALID, "this call's gradients have been taken, and what it saved for them is gone");
  spent_ = !stays;
  Gradients gradients;
  std::vector<int64_t> ends = inputs_;
  for (const size_t output : stops) gradients.stops.insert(ends.emplace_back(outputs_.at(output).variable));
  for (size_t i = 0; i < cotangents.size(); ++i) {
    std::optional<Array>& given = cotangents[i];
    if (!given || outputs_.at(i).variable == 0) continue;
    if (given->dtype != outputs_[i].dtype || given->shape != outputs_[i].shape)
      fail(SOL_INVALID, "a gradient of {} does not fit an output of {}", given->text(), outputs_[i].text());
    gradients.add(outputs_[i].variable, std::move(*given));
  }
  for (auto pullback = pullbacks_.rbegin(); pullback != pullbacks_.rend(); ++pullback) {
    (*pullback)(gradients);
    if (!stays) *pullback = nullptr;
  }
  std::vector<std::optional<Array>> results;
  gradients.stops.clear();
  for (const int64_t variable : ends) {
    std::optional<Array>& result = results.emplace_back(gradients.take(variable));
    if (result && result->data.use_count() != 1) result = result->copy();
  }
  return results;
}

}  // namespace sol::program
