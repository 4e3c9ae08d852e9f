// SOL's own operators for random numbers, which the recorder puts in place of PyTorch's. Each gets a fresh key.
#include "ir/library/random.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

// The first `dimensions` decide whether an element is dropped.
Value drop(Call& c) {
  const Value x = c.promoted();
  Shape shape = x.shape();
  std::fill(shape.begin() + std::clamp<int64_t>(c.integer("dimensions", x.rank()), 0, x.rank()), shape.end(), 1);
  return x * dropoutFactors(c.tensor("random_key"), shape, c.promoted("rate"));
}

Value flipCoins(Call& c) {
  return cast(less(uniform(c.tensor("random_key"), c.tensor().shape()), cast(c.tensor("chance"), DType::F32)), c.dtype);
}

}  // namespace

void addDraws(Operators& table) {
  table.define("drop", drop);
  table.define("flip_coins", flipCoins);
}

}  // namespace sol::pytorch
