// PyTorch's shared, writable memory, in terms of a graph's immutable values.
#pragma once

#include <map>

#include "plugins/frameworks/common/sizes.h"

namespace sol::pytorch {

using namespace frontend;

// Functionalizes views and in-place writes. A tensor is a chain of views of a storage. A write goes back along the
// chain to give the storage a new value, and the storage's other tensors are rebuilt from that when they are next read.
class Memory {
 public:
  explicit Memory(Sizes& sizes) : sizes_(sizes) {}

  void addInput(int64_t id, ir::Value value) { add(id, value, true); }
  void addResult(int64_t id, ir::Value value) { add(id, value, false); }
  // `value` is made of the source's by views, gathers and detaching alone.
  void addView(int64_t id, ir::Value value, int64_t source);
  // At other sizes, `id` might share the source's memory although it did not when it was recorded, or the reverse. If a
  // write makes that matter, the sizes are fixed.
  void doubt(int64_t id, int64_t source);

  const Shape& shapeOf(int64_t id) { return find(id).value.shape(); }
  ir::Value read(int64_t id);
  // With a flag, a write to an input happens only if that holds.
  void write(int64_t id, ir::Value value, std::optional<ir::Value> flag = std::nullopt);

 private:
  struct Storage {
    ir::Value value;
    bool external;
    int version = 0;
    Shape doubts;
    std::vector<size_t> twins;  // Storages that might be this one.
    bool twinWritten = false;
  };
  struct Tensor {
    ir::Value value;
    size_t storage;
    int version;
    std::vector<ir::Node> chain;
  };

  void add(int64_t id, ir::Value value, bool external);
  Tensor& find(int64_t id);
  void settle(const Storage& storage);

  Sizes& sizes_;
  std::vector<Storage> storages_;
  std::map<int64_t, Tensor> tensors_;
};

}  // namespace sol::pytorch
