#pragma once

#include "client/program/request.h"
#include "client/program/tape.h"

namespace sol::program {

// One plan for one segment. Several threads may run it.
class Specialization : public std::enable_shared_from_this<Specialization> {
 public:
  struct Binding {
    std::vector<Array> inputs;  // The plan's.
    PlanSizes sizes;
  };

  Specialization(const Segment& segment, Signature signature, std::shared_ptr<client::Executable> plan,
                 client::PrepackCache& prepackCache);

  const Signature& signature() const { return signature_; }
  const client::Executable& plan() const { return *plan_; }

  // Nothing if the plan does not fit these inputs.
  std::optional<Binding> bind(std::span<const Array> inputs) const;
  // Whether the plan has fixed a size that was meant to be variable, and that these inputs have changed.
  bool hasFixed(std::span<const Array> inputs) const;
  // The segment's outputs, and then any that measure its layers. A plan with gradients needs the tape.
  std::vector<Array> run(Binding binding, Tape* tape, const std::function<void()>& poll) const;
  // Times the plan at the sizes that it was made for. Inputs without data are filled with zeros.
  std::vector<client::Timing> profile(std::vector<Array> inputs) const;

 private:
  using Buffers = std::map<uint32_t, Array>;

  void labelOutputs();
  Array blank(uint32_t buffer, const PlanSizes& sizes) const;
  const client::Prepacked& prepacked(const Binding& binding) const;
  // Nothing if a check fails.
  std::optional<std::vector<Array>> runStage(size_t stage, const Binding& binding,
                                             client::Executable::RunOptions options = {}) const;
  void pullBack(const PlanSizes& sizes, Buffers buffers, const std::vector<int64_t>& variables,
                Tape::Gradients& gradients) const;

  Signature signature_;
  size_t outputs_;
  std::shared_ptr<client::Executable> plan_;
  std::vector<std::shared_ptr<const std::vector<Label>>> labels_;  // Of the outputs.
  client::PrepackCache& prepackCache_;
  mutable std::mutex mutex_;
  mutable std::optional<client::Prepacked> prepacked_;
};

}  // namespace sol::program
