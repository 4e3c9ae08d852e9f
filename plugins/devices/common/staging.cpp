// All threads of a workgroup copy a tile's operands into shared memory together, each in the order that they lie in.
#include "ir/kernel/math.h"
#include "plugins/devices/common/product.h"

namespace sol::gpu {
namespace {

// The most values that a thread holds for the next panel while it multiplies this one.
constexpr int kMostHeld = 64;

// Values that are all the lanes of one load, widened at most, or else zeros.
struct Plain {
  Value load;
  Condition inside;
};

std::optional<Plain> plainSourceOf(Builder& b, Values values) {
  Condition inside;
  while (b[values[0].id].op == Op::Select) {
    const int condition = b[values[0].id].operands[0];
    for (Value& value : values) {
      const int zero = number(value, 0).id;
      const ir::loop::Instruction& in = b[value.id];
      if (in.op != Op::Select || in.operands[0] != condition || in.operands[2] != zero) return std::nullopt;
      value.id = in.operands[1];
    }
    inside = both(inside, Value{&b, condition});
  }
  Value load = values[0];
  while (b[load.id].code != Code::Load && !b[load.id].operands.empty()) load.id = b[load.id].operands[0];
  if (b[load.id].code != Code::Load || load.lanes() != std::ssize(values)) return std::nullopt;
  for (int lane = 0; const Value value : values) {
    if (ir::loop::convert(laneOf(load, lane++), value.dtype()).id != value.id) return std::nullopt;
  }
  return Plain{load, inside};
}

// Threads that touch neighbouring rows would otherwise all meet in one bank.
int paddingFor(const Limits& limits, const Schedule& schedule, DType stored, bool liesAlongDepth) {
  if (limits.processor != 0 || (schedule.matrix == 0 && !liesAlongDepth)) return 0;
  return liesAlongDepth ? 16 / bytesOf(stored) : 8;
}

// Copies one side, in units of a few elements that lie side by side.
class Copier {
 public:
  Copier(Workgroup& group, const Product& product, const Product::Side& side, Size batch, Size tile, int length,
         const Schedule& schedule, DType stored)
      : group_(group),
        b_(group.b),
        product_(product),
        side_(side),
        batch_(std::move(batch)),
        tile_(std::move(tile)),
        length_(length),
        depth_(schedule.depth),
        alongDepth_(side.liesAlongDepth && schedule.matrix != 0),
        pitch_((alongDepth_ ? depth_ : length) + paddingFor(group.limits, schedule, stored, side.liesAlongDepth)),
        array_(group.shared(stored, int64_t{elements()} * schedule.buffers)),
        width_(product.dtype == DType::F32 ? group.limits.vector : 1) {
    const int along = side.liesAlongDepth ? depth_ : length;
    const Size extent = side.liesAlongDepth ? product.depth() : side.extent;
    while (width_ > 1 && (along % width_ != 0 || extent % width_ != 0 || length * depth_ < group.threads * width_))
      width_ /= 2;
  }

  Panel panel(const Size& buffer) const { return {array_, buffer * elements(), pitch_, alongDepth_}; }
  int turns() const { return (units() + group_.threads - 1) / group_.threads; }
  int held() const { return turns() * width_; }

  // The thread's unit in one of its turns.
  Values fetch(const Size& panel, const Size& turn) const {
    const auto [position, step] = unitOf(turn);
    const bool along = side_.liesAlongDepth;
    const int across = along ? 1 : width_;
    const Run run = runOf(b_, tile_ * (length_ / across) + position, across, side_.extent);
    const int steps = along ? width_ : 1;
    const Size index = panel * (depth_ / steps) + step;
    const Condition inside = below(b_, index, product_.depth() / steps);
    const Size first = b_.name(min(index, product_.depth() / steps - 1), product_.depth() / steps) * steps;
    Values values;
    for (int i = 0; i < width_; ++i) {
      const Shape at = unflatten(first + (along ? i : 0), product_.depths);
      const Value value = side_.read(b_, batch_, run.positions[along ? 0 : i], at, {});
      values.push_back(inside ? select(*inside, value, number(value, 0)) : value);
    }
    return values;
  }

  void put(const Size& buffer, const Size& turn, Values values) const {
    const Size offset = offsetOf(buffer, turn);
    when(b_, exists(turn), [&] {
      // Only float16 has a store that rounds.
      for (Value& value : values) value = array_.dtype == DType::BF16 ? ir::loop::convert(value, DType::BF16) : value;
      if (keepsOrder()) return store(b_, array_, offset, {width_}, join(values));
      for (int i = 0; i < width_; ++i) store(b_, array_, offset + i * pitch_, {}, values[i]);
    });
  }

  // In place of `put`, has the device fetch the values again by itself. False if it cannot.
  bool send(const Size& buffer, const Size& turn, const Values& values) const {
    if (group_.limits.copies == 0 || !keepsOrder() || width_ * bytesOf(array_.dtype) < 4) return false;
    const std::optional<Plain> plain = plainSourceOf(b_, values);
    if (!plain || plain->load.dtype() != array_.dtype) return false;
    when(b_, exists(turn), [&] {
      ir::loop::Instruction copy = b_[plain->load.id];
      copy.code = Code::CopyToShared;
      copy.immediate = array_.buffer;
      copy.operands.push_back(b_.lower(offsetOf(buffer, turn)).id);
      copy.operands.push_back(plain->inside.value_or(b_.integer(DType::Bool, 1)).id);
      b_.effect(std::move(copy));
    });
    return true;
  }

  void copy(const Size& panel) const {
    const auto turn = [&](const Size& number) { put(0, number, fetch(panel, number)); };
    if (turns() > 4) return b_.loop(turns(), turn);
    for (int i = 0; i < turns(); ++i) turn(i);
  }

 private:
  int elements() const { return pitch_ * (alongDepth_ ? length_ : depth_); }
  int units() const { return length_ * depth_ / width_; }
  bool keepsOrder() const { return alongDepth_ == side_.liesAlongDepth; }
  Condition exists(const Size& turn) const { return below(b_, turn * group_.threads + group_.thread, units()); }

  Size offsetOf(const Size& buffer, const Size& turn) const {
    const auto [position, step] = unitOf(turn);
    return side_.liesAlongDepth ? panel(buffer).at(position, step * width_) : panel(buffer).at(position * width_, step);
  }

  // Its position and its step. The one along which it lies counts units.
  std::pair<Size, Size> unitOf(const Size& turn) const {
    const Size unit = min(turn * group_.threads + group_.thread, units() - 1);
    const int inner = (side_.liesAlongDepth ? depth_ : length_) / width_;
    const Size fast = b_.name(unit % inner, inner);
    const Size slow = b_.name(unit / inner, units() / inner);
    return side_.liesAlongDepth ? std::pair(slow, fast) : std::pair(fast, slow);
  }

  Workgroup& group_;
  Builder& b_;
  const Product& product_;
  const Product::Side& side_;
  Size batch_;
  Size tile_;
  int length_;
  int depth_;
  bool alongDepth_;  // In shared memory.
  int pitch_;
  Array array_;
  int width_;
};

}  // namespace

void stagePanels(Workgroup& group, const Product& product, const Tile& tile, const Schedule& schedule, DType stored,
                 const std::function<void(const Panel&, const Panel&)>& multiply) {
  Builder& b = group.b;
  const std::array sides{
      Copier(group, product, product.rows, tile.piece.batch, tile.down, tile.rows, schedule, stored),
      Copier(group, product, product.columns, tile.piece.batch, tile.across, tile.columns, schedule, stored)};
  const Size all = ceilDiv(product.depth(), schedule.depth);
  const auto [first, panels] = tile.piece.shareOf(b, all);
  const auto own = [&, first = first](const Size& panel) { return first == 0 ? panel : b.name(first + panel, all); };
  if (schedule.buffers == 1) {
    b.loop(panels, [&](const Size& panel) {
      for (const Copier& side : sides) side.copy(own(panel));
      group.barrier();
      multiply(sides[0].panel(0), sides[1].panel(0));
      group.barrier();
    });
    return;
  }
  if (sides[0].held() + sides[1].held() > kMostHeld) fail(SOL_INVALID, "the next panel does not fit the registers");
  b.ifLess(0, panels, [&] {
    for (const Copier& side : sides) side.copy(own(0));
  });
  group.barrier();
  // The loads for the next panel are under way while this one is multiplied.
  b.loop(panels, [&, panels = panels](const Size& panel) {
    const Size next = own(b.name(min(panel + 1, panels - 1), panels));
    const Size buffer = b.name(panel % 2, 2);
    std::vector<std::tuple<const Copier*, int, Values>> held;
    for (const Copier& side : sides) {
      for (int turn = 0; turn < side.turns(); ++turn) {
        const Values values = side.fetch(next, turn);
        if (!side.send(1 - buffer, turn, values)) held.emplace_back(&side, turn, values);
      }
    }
    multiply(sides[0].panel(buffer), sides[1].panel(buffer));
    for (const auto& [side, turn, values] : held) side->put(1 - buffer, turn, values);
    if (std::ssize(held) < sides[0].turns() + sides[1].turns()) b.effect({Code::AwaitCopies});
    group.barrier();
  });
}

}  // namespace sol::gpu
