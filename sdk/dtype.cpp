#include "sdk/dtype.h"

#include <Eigen/Core>
#include <bit>

#include "sdk/schemas/graph.capnp.h"

namespace sol {

static_assert(static_cast<size_t>(wire::DType::F64) + 1 == kDTypes.size(), "graph.capnp lists the dtypes too");

using Eigen::numext::bit_cast;

double decodeFloat(DType dtype, uint64_t bits) {
  switch (dtype) {
    case DType::F16: return static_cast<float>(bit_cast<Eigen::half>(static_cast<uint16_t>(bits)));
    case DType::BF16: return static_cast<float>(bit_cast<Eigen::bfloat16>(static_cast<uint16_t>(bits)));
    case DType::F32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    default: return std::bit_cast<double>(bits);
  }
}

uint64_t encodeFloat(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::F16: return bit_cast<uint16_t>(Eigen::half(single));
    case DType::BF16: return bit_cast<uint16_t>(Eigen::bfloat16(single));
    case DType::F32: return std::bit_cast<uint32_t>(single);
    default: return std::bit_cast<uint64_t>(value);
  }
}

}  // namespace sol
