// Symbolic sizes as the flat table that graphs and plans carry on the wire.
#pragma once

#include <map>
#include <tuple>

#include "ir/core/shape.h"
#include "sdk/schemas/graph.capnp.h"

namespace sol::ir {

class SizeTable {
 public:
  using Step = std::tuple<wire::SizeStep::Kind, int64_t, int64_t>;

  // The row that holds `size`, added if need be.
  uint32_t row(const Size& size);
  std::vector<uint32_t> rows(std::span<const Size> sizes);

  unsigned size() const { return steps_.size(); }
  const std::vector<Step>& steps() const { return steps_; }
  void write(capnp::List<wire::SizeStep>::Builder list) const;

 private:
  uint32_t step(wire::SizeStep::Kind kind, int64_t a, int64_t b = 0);

  std::vector<Step> steps_;
  std::map<Step, uint32_t> rows_;
};

// An input's dimension gives a symbol its value if it is that symbol, or a multiple of it such as 32*#1.
struct Binding {
  int symbol;
  int64_t multiple;
};
std::optional<Binding> bindingBy(const Size& dimension);

// The size in each row.
std::vector<Size> readSizes(capnp::List<wire::SizeStep>::Reader list, bool trusted);

}  // namespace sol::ir
