#pragma once

#include "client/flow/request.h"
#include "client/flow/tape.h"

namespace sol::flow {

// One plan for one segment. Several threads may run it.
class Variant : public std::enable_shared_from_this<Variant> {
 public:
  struct Binding {
    std::vector<Array> inputs;  // The plan's.
    client::Executable::Sizes sizes;
  };

  Variant(const Segment& segment, Signature signature, const Planner& planner, client::Shelf& shelf);

  const Signature& signature() const { return signature_; }
  const client::Executable& plan() const { return *plan_; }

  // Nothing if the plan does not hold for these.
  std::optional<Binding> bind(std::span<const Array> inputs) const;
  // The segment's outputs. A plan with gradients needs the tape.
  std::vector<Array> run(Binding binding, Tape* tape) const;
  // At the sizes that it was made for, on zeros for the inputs that have no data.
  std::vector<client::Timing> profile(std::vector<Array> inputs) const;

 private:
  using Buffers = std::map<uint32_t, Array>;

  void labelOutputs();
  Array blank(uint32_t buffer, const client::Executable::Sizes& sizes) const;
  const client::Prepared& prepared(const Binding& binding) const;
  // Nothing if a check fails.
  std::optional<std::vector<Array>> runStage(size_t stage, const Binding& binding,
                                             std::vector<client::Timing>* timings) const;
  void pullBack(const client::Executable::Sizes& sizes, Buffers buffers, const std::vector<int64_t>& variables,
                Tape::Gradients& gradients) const;

  Signature signature_;
  size_t outputs_;
  std::shared_ptr<client::Executable> plan_;
  std::vector<std::shared_ptr<const std::vector<Label>>> labels_;  // Of the outputs.
  client::Shelf& shelf_;
  mutable std::mutex mutex_;
  mutable std::optional<client::Prepared> prepared_;
};

}  // namespace sol::flow
