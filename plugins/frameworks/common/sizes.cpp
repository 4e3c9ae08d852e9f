#include "plugins/frameworks/common/sizes.h"

#include <algorithm>
#include <numeric>

namespace sol::frontend {
namespace {

constexpr int64_t kLongestPeriod = 1 << 12;

// The least step of a symbol that leaves all remainders in `size` as they are, or more than kLongestPeriod.
int64_t periodOf(const Size& size, int symbol) {
  int64_t period = 1;
  for (const Size::Term& term : size.terms()) {
    for (const Size::Factor& atom : term.factors) {
      if (atom->kind != Size::Atom::Kind::Div || !atom->b.isConstant() || !atom->a.symbols().contains(symbol)) continue;
      const int64_t divisor = std::clamp<int64_t>(atom->b.constant(), 1, kLongestPeriod + 1);
      period = std::min(std::lcm(period, divisor * periodOf(atom->a, symbol)), kLongestPeriod + 1);
    }
  }
  return period;
}

}  // namespace

int wrapped(int64_t axis, int rank) {
  rank = std::max(rank, 1);
  if (axis < -rank || axis >= rank) fail(SOL_UNSUPPORTED, "it uses dimension {} of a tensor that has {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Sizes::Sizes(std::vector<int64_t> recorded) : recorded_(std::move(recorded)) {
  for (const int64_t value : recorded_) {
    if (value < 1) fail(SOL_INVALID, "a variable size must be at least 1, not {}", value);
    symbols_.push_back(Size::symbol(static_cast<int>(symbols_.size())));
  }
}

const Size& Sizes::symbol(size_t id) const {
  if (id >= symbols_.size()) fail(SOL_INVALID, "the trace has no size #{}", id);
  return symbols_[id];
}

bool Sizes::renumber(const std::function<bool(size_t now, int before)>& keep) {
  std::map<int, Size> moved;
  std::vector<int64_t> values;
  std::set<int> used;
  for (const Size& size : symbols_) used.merge(size.symbols());
  for (const int id : used) {
    moved[id] = keep(values.size(), id) ? Size::symbol(static_cast<int>(values.size())) : recorded_[id];
    values.push_back(recorded_[id]);
  }
  const Shape before = symbols_;
  for (Size& size : symbols_) size = size.substitute([&](const Size::Atom& atom) { return moved.at(atom.id); });
  recorded_ = std::move(values);
  if (symbols_ != before) periods_.clear();
  return symbols_ != before;
}

// Writes a symbol as a whole number of periods, which is at least 1, less what the recorded size lacks to fill them.
Size Sizes::withPeriods(const Size& size, const std::map<int, int64_t>& periods) const {
  return size.substitute([&](const Size::Atom& atom) -> std::optional<Size> {
    const auto found = periods.find(atom.id);
    if (found == periods.end()) return std::nullopt;
    const int64_t period = found->second;
    return ceilDiv(Size::symbol(atom.id), period) * period - (period - recorded_[atom.id] % period) % period;
  });
}

Size Sizes::inPeriods(const Size& size) {
  Size same = withPeriods(size, periods_);
  if (same == size) return same;
  graph_->assume(same - size);
  graph_->assume(size - same);
  return same;
}

// Starts over with longer periods, if they close the gap between two sizes. One symbol's is tried before all together.
void Sizes::findPeriods(const Size& gap) {
  std::vector<std::map<int, int64_t>> trials;
  std::map<int, int64_t> all;
  for (const int id : gap.symbols()) {
    const int64_t before = periods_.contains(id) ? periods_[id] : 1;
    const int64_t period = std::lcm(before, periodOf(gap, id));
    if (period == before || period > kLongestPeriod) continue;
    trials.push_back({{id, period}});
    all[id] = period;
  }
  trials.push_back(std::move(all));
  for (std::map<int, int64_t>& periods : trials) {
    if (periods.empty() || withPeriods(gap, periods) != 0) continue;
    periods.merge(periods_);
    periods_ = std::move(periods);
    throw Respecialized{};
  }
}

void Sizes::replace(int symbol, const Size& value) {
  for (Size& size : symbols_) {
    size = size.substitute(
        [&](const Size::Atom& atom) { return atom.id == symbol ? std::optional(value) : std::nullopt; });
  }
  throw Respecialized{};
}

int64_t Sizes::fix(const Size& size) {
  if (size.isConstant()) return size.constant();
  const int last = *size.symbols().rbegin();
  replace(last, recorded_[last]);
}

void Sizes::requireEqual(const Size& a, const Size& b) {
  if (a == b) return;
  if (recorded(a) != recorded(b)) fail(SOL_UNSUPPORTED, "the sizes {} and {} differ", recorded(a), recorded(b));
  const std::set<int> involved = (a - b).symbols();
  // Solves for one symbol. For example, a mask's length may be the KV cache's plus the input's.
  for (auto id = involved.rbegin(); id != involved.rend(); ++id) {
    const auto gapAt = [&](const Size& value) {
      return (a - b).substitute(
          [&](const Size::Atom& atom) { return atom.id == *id ? std::optional(value) : std::nullopt; });
    };
    const Size slope = gapAt(1) - gapAt(0);
    if (!slope.isConstant() || slope == 0) continue;
    const Size solution = (slope.constant() > 0 ? 0 - gapAt(0) : gapAt(0)) / std::abs(slope.constant());
    if (gapAt(solution) == 0 && recorded(solution) == recorded_[*id]) replace(*id, solution);
  }
  if (involved.size() == 2) {
    const int first = *involved.begin();
    const int second = *involved.rbegin();
    const Size merged = (a - b).substitute([&](const Size::Atom&) { return Size::symbol(first); });
    if (merged == 0 && recorded_[first] == recorded_[second]) replace(second, Size::symbol(first));
  }
  if (findsPeriods) findPeriods(a - b);
  // One symbol may be enough, such as the batch in x.view(2, -1). The earlier ones are the less likely to change.
  for (const int id : involved) {
    const auto atRecorded = [&](const Size::Atom& atom) {
      return atom.id == id ? std::optional<Size>(recorded_[id]) : std::nullopt;
    };
    if ((a - b).substitute(atRecorded) == 0) replace(id, recorded_[id]);
  }
  fix(a - b);
}

bool Sizes::equal(const Size& a, const Size& b) {
  if (recorded(a) == recorded(b)) {
    requireEqual(a, b);
    return true;
  }
  graph_->assume(max(a - b, b - a) - 1);
  return false;
}

bool Sizes::less(const Size& a, const Size& b) {
  const bool holds = recorded(a) < recorded(b);
  graph_->assume(holds ? b - a - 1 : a - b);
  return holds;
}

Size Sizes::broadcast(const Size& a, const Size& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  if ((recorded(a) == 1) != (recorded(b) == 1)) requireEqual(recorded(a) == 1 ? a : b, 1);
  requireEqual(a, b);
  return a;
}

Shape Sizes::commonShape(const std::vector<Shape>& shapes) {
  Shape common;
  for (const Shape& shape : shapes) {
    if (shape.size() > common.size()) common.insert(common.begin(), shape.size() - common.size(), 1);
    auto size = common.end() - std::ssize(shape);
    for (const Size& own : shape) {
      *size = broadcast(*size, own);
      ++size;
    }
  }
  return common;
}

Value Sizes::expand(Value x, const Shape& shape) {
  const Shape common = commonShape({x.shape(), shape});
  if (common.size() != shape.size()) fail(SOL_UNSUPPORTED, "a tensor has too many dimensions to be broadcast");
  for (size_t i = 0; i < shape.size(); ++i) requireEqual(common[i], shape[i]);
  return ir::broadcast(x, shape);
}

Value Sizes::elementwise(Op op, std::vector<Value> operands) {
  std::vector<Shape> shapes(operands.size());
  std::ranges::transform(operands, shapes.begin(), &Value::shape);
  commonShape(shapes);
  return ir::elementwise(op, std::move(operands));
}

Value Sizes::view(Value x, Shape shape) {
  for (const Size& size : shape) {
    if (less(size, 0)) requireEqual(size, -1);
  }
  if (const auto open = std::ranges::find(shape, Size(-1)); open != shape.end()) {
    // Sizes that both sides have cancel first, because polynomials divide only by single terms.
    *open = 1;
    Shape above = x.shape();
    Shape below;
    for (const Size& size : shape) {
      if (const auto same = std::ranges::find(above, size); same != above.end()) {
        above.erase(same);
      } else {
        below.push_back(size);
      }
    }
    *open = product(above) / product(below);
  }
  requireEqual(product(x.shape()), product(shape));
  return reshape(x, std::move(shape));
}

void Sizes::requireWithinLimit(ir::NodeId first) const {
  for (ir::NodeId id = first; id < graph_->size(); ++id) {
    const int64_t elements = recorded(product((*graph_)[id].type.shape));
    if (elements > mostElements)
      fail(SOL_UNSUPPORTED, "a tensor of {} elements is past the limit of {}", elements, mostElements);
    for (const Size& size : (*graph_)[id].type.shape) {  // An empty tensor's dimension may still be too large.
      require(recorded(requireShort(size)) <= kMaxElements, "a dimension is past the limit on elements");
    }
  }
}

}  // namespace sol::frontend
