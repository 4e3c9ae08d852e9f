#include "ir/core/size_table.h"

namespace sol::ir {

using Kind = wire::SizeStep::Kind;

uint32_t SizeTable::step(Kind kind, int64_t a, int64_t b) {
  const auto [entry, added] = rows_.emplace(Step{kind, a, b}, steps_.size());
  if (added) steps_.push_back(entry->first);
  return entry->second;
}

uint32_t SizeTable::row(const Size& size) {
  if (size.isConstant()) return step(Kind::CONSTANT, size.offset());
  if (const Size::Atom* atom = size.atom()) {
    using enum Size::Atom::Kind;
    if (atom->kind == Index) fail(SOL_INTERNAL, "the index {} escaped its kernel", size.text());
    if (atom->kind == Symbol) return step(Kind::SYMBOL, atom->id);
    const uint32_t a = row(atom->a);
    return step(atom->kind == Div ? Kind::FLOOR_DIV : atom->kind == Min ? Kind::MIN : Kind::MAX, a, row(atom->b));
  }
  Size::Term last = size.terms().back();
  if (const Size rest = size - Size(last); rest != 0) {
    const uint32_t a = row(rest);
    return step(Kind::ADD, a, row(Size(last)));
  }
  const uint32_t factor = row(Size(Size::Term{1, {last.factors.back()}}));
  last.factors.pop_back();
  return step(Kind::MUL, row(Size(last)), factor);
}

std::vector<uint32_t> SizeTable::rows(std::span<const Size> sizes) {
  return mapped(sizes, [&](const Size& size) { return row(size); });
}

void SizeTable::write(capnp::List<wire::SizeStep>::Builder list) const {
  for (unsigned i = 0; i < steps_.size(); ++i) {
    const auto [kind, a, b] = steps_[i];
    list[i].setKind(kind);
    list[i].setA(a);
    list[i].setB(b);
  }
}

std::optional<Binding> bindingBy(const Size& dimension) {
  if (dimension.offset() != 0 || dimension.terms().size() != 1) return std::nullopt;
  const auto& [coefficient, factors] = dimension.terms().front();
  if (coefficient < 1 || factors.size() != 1 || !factors.front()->isLeaf()) return std::nullopt;
  return Binding{factors.front()->id, coefficient};
}

std::vector<Size> readSizes(capnp::List<wire::SizeStep>::Reader list, bool trusted) {
  std::vector<Size> sizes;
  const auto earlier = [&](int64_t row) {
    if (row < 0 || row >= std::ssize(sizes)) fail(SOL_INVALID, "size {} is used before it is defined", row);
    return sizes[row];
  };
  const auto read = [&](wire::SizeStep::Reader step) -> Size {
    switch (step.getKind()) {
      case Kind::CONSTANT: return step.getA();
      case Kind::SYMBOL: return Size::symbol(static_cast<int>(step.getA()));
      case Kind::ADD: return earlier(step.getA()) + earlier(step.getB());
      case Kind::MUL: return earlier(step.getA()) * earlier(step.getB());
      case Kind::FLOOR_DIV: return earlier(step.getA()) / earlier(step.getB());
      case Kind::MIN: return min(earlier(step.getA()), earlier(step.getB()));
      case Kind::MAX: return max(earlier(step.getA()), earlier(step.getB()));
    }
    fail(SOL_INVALID, "unknown kind of size");
  };
  for (const auto step : list) sizes.push_back(trusted ? read(step) : requireShort(read(step)));
  return sizes;
}

}  // namespace sol::ir
