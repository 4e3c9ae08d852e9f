// The gradients of attention, as in Dao, "FlashAttention-2" (2023). The softmax's weights P are worked out again from
// the forward pass's statistics, so no matrix of scores is stored. With dS = P * (dO V^T - delta):
//
//   dQ = dS K, dK = dS^T Q and dV = P^T dO
//
// Each is a program of its own, whose workgroups own the rows that they write. So no sum depends on timing.
#include "ir/loop/series.h"
#include "plugins/devices/gpu/kernels/attention.h"

namespace sol::gpu {
namespace {

using enum ir::AttentionView::Operand;

// P times the dropout factors, or dS.
Values weightsOf(const AttentionBlock& block, const std::vector<Run>& others, bool ofScores) {
  Values weights = block.scores(others);
  const Values ofWeights = ofScores ? block.dots(kOutputGradient, kValue, others) : Values();
  for (int cell = 0; cell < std::ssize(weights); ++cell) {
    const auto [query, key] = block.pairAt(cell, others);
    const Value weight =
        flushedExpOfNegative(weights[cell] - block.read(kPeak, query, 0)) * block.read(kNorm, query, 0);
    const Value factor = block.read(kFactors, query, key);
    weights[cell] = weight * (ofScores ? ofWeights[cell] * factor - block.read(kDelta, query, 0) : factor);
  }
  return weights;
}

}  // namespace

void lowerAttentionGradient(Lowering& out) {
  for (const auto& [result, summed] : {std::pair(kQuery, kKey), {kKey, kQuery}, {kValue, kOutputGradient}}) {
    addAttentionProgram(out, result, result != kQuery, [result = result, summed = summed](AttentionBlock& block) {
      const bool ofScores = result != kValue;
      block.sweep(summed, [&](const std::vector<Run>& others) { return weightsOf(block, others, ofScores); });
      for (int row = 0; row < block.g.rows; ++row) block.write(result, row, ofScores ? block.scale() : block.b.real(1));
    });
  }
}

}  // namespace sol::gpu
