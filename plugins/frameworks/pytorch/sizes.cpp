#include "plugins/frameworks/pytorch/sizes.h"

#include "sdk/error.h"

namespace sol::pytorch {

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
  for (int id = 0; id < std::ssize(symbols_); ++id) {
    if (symbols_[id] != Size::symbol(id)) continue;
    moved[id] = keep(values.size(), id) ? Size::symbol(static_cast<int>(values.size())) : recorded_[id];
    values.push_back(recorded_[id]);
  }
  const Shape before = symbols_;
  for (Size& size : symbols_) size = size.substitute([&](const Size::Atom& atom) { return moved.at(atom.id); });
  recorded_ = std::move(values);
  return symbols_ != before;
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
  // A mask's length may be the cache's plus the input's.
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
  if (recorded(a) != recorded(b)) requireEqual(recorded(a) == 1 ? a : b, 1);
  requireEqual(a, b);
  return a;
}

}  // namespace sol::pytorch
