// The main loop over K of the tiled GEMMs. All threads of a workgroup copy a block of A and of B to shared memory, and
// read each operand along its contiguous axis. With two buffers, the next block loads while this one is multiplied: by
// asynchronous copies where the device has them, and otherwise through registers. With more, and only by such copies,
// several blocks are under way at once, which covers the latency of memory.
#include <utility>
#include "ir/loop/math.h"
#include "plugins/devices/gpu/gemm/contraction.h"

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
      const Instruction& in = b[value.id];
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

// Pads the pitch against bank conflicts between threads that touch neighbouring rows.
int paddingFor(const Limits& limits, const Schedule& schedule, DType stored, bool liesAlongK) {
  if (limits.processor != 0 || (schedule.mma == 0 && !liesAlongK)) return 0;
  return liesAlongK ? 16 / bytesOf(stored) : 8;
}

// Copies one operand, in units of a few contiguous elements.
class Copier {
 public:
  Copier(Workgroup& group, const Contraction& contraction, const Contraction::Side& side, Size batch, Size tile,
         int length, const Schedule& schedule, DType stored)
      : group_(group),
        b_(group.b),
        contraction_(contraction),
        side_(side),
        batch_(std::move(batch)),
        tile_(std::move(tile)),
        length_(length),
        depth_(schedule.depth),
        alongK_(side.liesAlongK && schedule.mma != 0),
        pitch_((alongK_ ? depth_ : length) + paddingFor(group.limits, schedule, stored, side.liesAlongK)),
        array_(group.shared(stored, int64_t{elements()} * schedule.buffers)),
        width_(contraction.dtype == DType::F32 ? group.limits.vector : 1) {
    if (isHalf(stored) && group.b.conventions().widestBytes > 0) width_ = group.b.conventions().widestVector(stored);
    const int along = side.liesAlongK ? depth_ : length;
    const Size extent = side.liesAlongK ? contraction.k() : side.extent;
    while (width_ > 1 && (along % width_ != 0 || extent % width_ != 0 || length * depth_ < group.threads * width_))
      width_ /= 2;
  }

  Panel panel(const Size& buffer) const { return {array_, buffer * elements(), pitch_, alongK_}; }
  int turns() const { return (units() + group_.threads - 1) / group_.threads; }
  int held() const { return turns() * width_; }

  // The thread's unit in one of its turns.
  Values fetch(const Size& panel, const Size& turn) const {
    const auto [position, step] = unitOf(turn);
    const bool along = side_.liesAlongK;
    const int across = along ? 1 : width_;
    const Run run = runOf(b_, tile_ * (length_ / across) + position, across, side_.extent);
    const int steps = along ? width_ : 1;
    const Size index = panel * (depth_ / steps) + step;
    const Condition inside = below(b_, index, contraction_.k() / steps);
    const Size first = b_.name(min(index, contraction_.k() / steps - 1), contraction_.k() / steps) * steps;
    Values values;
    for (int i = 0; i < width_; ++i) {
      const Shape at = unflatten(first + (along ? i : 0), contraction_.axesOfK);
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

  // The load that send() would replace, or nothing if it cannot.
  std::optional<Plain> sourceOf(const Values& values) const {
    if (group_.limits.copies == 0 || !keepsOrder() || width_ * bytesOf(array_.dtype) < 4) return std::nullopt;
    const std::optional<Plain> plain = plainSourceOf(b_, values);
    return plain && plain->load.dtype() == array_.dtype ? plain : std::nullopt;
  }

  // In place of put(), turns the values' load into an asynchronous copy to shared memory. False if it cannot.
  bool send(const Size& buffer, const Size& turn, const Values& values) const {
    const std::optional<Plain> plain = sourceOf(values);
    if (!plain) return false;
    when(b_, exists(turn), [&] {
      Instruction copy = b_[plain->load.id];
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
  int elements() const { return pitch_ * (alongK_ ? length_ : depth_); }
  int units() const { return length_ * depth_ / width_; }
  bool keepsOrder() const { return alongK_ == side_.liesAlongK; }
  Condition exists(const Size& turn) const { return below(b_, turn * group_.threads + group_.thread, units()); }

  Size offsetOf(const Size& buffer, const Size& turn) const {
    const auto [position, step] = unitOf(turn);
    return side_.liesAlongK ? panel(buffer).at(position, step * width_) : panel(buffer).at(position * width_, step);
  }

  // A unit's position along M or N, and its step along K. Along the contiguous axis, it counts units and not elements.
  std::pair<Size, Size> unitOf(const Size& turn) const {
    const Size unit = min(turn * group_.threads + group_.thread, units() - 1);
    const int inner = (side_.liesAlongK ? depth_ : length_) / width_;
    const Size fast = b_.name(unit % inner, inner);
    const Size slow = b_.name(unit / inner, units() / inner);
    return side_.liesAlongK ? std::pair(slow, fast) : std::pair(fast, slow);
  }

  Workgroup& group_;
  Builder& b_;
  const Contraction& contraction_;
  const Contraction::Side& side_;
  Size batch_;
  Size tile_;
  int length_;
  int depth_;
  bool alongK_;  // Whether the copy in shared memory is contiguous along K.
  int pitch_;
  Array array_;
  int width_;
};

// Each turn of the loop reuses the buffer of the panel before for the one that is `stages` - 1 ahead. Past the end it
// copies the last panel again, so that the loop has no branch. The operands of each step are read during the step
// before it, even across the barrier, so that the multiplications never wait for shared memory.
void pipeline(Workgroup& group, std::span<const Copier> sides, int stages, const Size& panels,
              const std::function<Size(const Size&)>& own, const Steps& steps) {
  Builder& b = group.b;
  const auto request = [&](const Size& panel) {
    const Size buffer = b.name(panel % stages, stages);
    for (const Copier& side : sides) {
      for (int turn = 0; turn < side.turns(); ++turn) {
        const Values values = side.fetch(own(b.name(min(panel, panels - 1), panels)), turn);
        if (!side.send(buffer, turn, values)) side.put(buffer, turn, values);
      }
    }
    b.effect({Code::CommitCopies});
  };
  const auto read = [&](const Size& panel, int step) {
    if (step == 0) {
      b.effect({.code = Code::AwaitCopies, .immediate = stages - 2});
      group.barrier();
    }
    const Size buffer = b.name(panel % stages, stages);
    return steps.read(sides[0].panel(buffer), sides[1].panel(buffer), step);
  };
  b.ifLess(0, panels, [&] {
    for (int panel = 0; panel < stages - 1; ++panel) request(panel);
    const Values ahead = ir::mapped(read(0, 0), [&](Value operand) { return b.variable(operand); });
    b.loop(panels, [&](const Size& panel) {
      Values operands = ir::mapped(ahead, [&](Value operand) { return b.read(operand); });
      for (int step = 1; step <= steps.count; ++step) {
        if (step == steps.count) request(panel + (stages - 1));
        steps.multiply(std::exchange(operands, read(panel + step / steps.count, step % steps.count)));
      }
      for (size_t i = 0; i < ahead.size(); ++i) b.assign(ahead[i], operands[i]);
    });
    b.effect({Code::AwaitCopies});
  });
}

}  // namespace

void stagePanels(Workgroup& group, const Contraction& contraction, const Tile& tile, const Schedule& schedule,
                 DType stored, const std::function<void(const Panel&, const Panel&)>& multiply, const Steps* steps) {
  Builder& b = group.b;
  const std::array sides{
      Copier(group, contraction, contraction.a, tile.split.batch, tile.down, tile.rows, schedule, stored),
      Copier(group, contraction, contraction.b, tile.split.batch, tile.across, tile.columns, schedule, stored)};
  const Size all = ceilDiv(contraction.k(), schedule.depth);
  const auto [first, panels] = tile.split.shareOf(b, all);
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
  const auto copiesItself = [&](const Copier& side) { return side.sourceOf(side.fetch(own(0), 0)).has_value(); };
  if (schedule.buffers > 2 && steps != nullptr && std::ranges::all_of(sides, copiesItself))
    return pipeline(group, sides, schedule.buffers, panels, own, *steps);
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
