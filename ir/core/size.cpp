// The polynomial arithmetic of sizes.
#include "ir/core/size.h"

#include <algorithm>
#include <numeric>

#include "ir/core/limits.h"
#include "sdk/arithmetic.h"

namespace sol::ir {
namespace {

using Kind = Size::Atom::Kind;
using Term = Size::Term;

constexpr int64_t kNominalSymbol = 4;
constexpr size_t kMostTermsOfProduct = 16 * kMaxSizeLength;

std::strong_ordering compareAtoms(const Size::Factor& a, const Size::Factor& b) {
  return a == b ? std::strong_ordering::equal : *a <=> *b;
}

bool before(const Size::Factor& a, const Size::Factor& b) { return compareAtoms(a, b) < 0; }

std::strong_ordering compareFactors(const Term& a, const Term& b) {
  return std::lexicographical_compare_three_way(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                                                compareAtoms);
}

Size atomic(Size::Atom atom) { return Size(Term{1, {std::make_shared<const Size::Atom>(std::move(atom))}}); }

// term / divisor, if nothing is left over.
std::optional<Size> divideExactly(const Term& term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0 || !std::ranges::includes(term.factors, divisor.factors, before)) {
    return std::nullopt;
  }
  Term quotient{term.coefficient / divisor.coefficient, {}};
  std::ranges::set_difference(term.factors, divisor.factors, std::back_inserter(quotient.factors), before);
  return Size(std::move(quotient));
}

// Splits `size` into quotient * divisor + rest, moving into the quotient each term that divides exactly.
std::pair<Size, Size> split(const Size& size, const Term& divisor) {
  Size quotient = divisor.factors.empty() ? floorQuotient(size.offset(), divisor.coefficient) : 0;
  for (const Term& term : size.terms()) quotient = quotient + divideExactly(term, divisor).value_or(0);
  return {quotient, size - quotient * Size(divisor)};
}

bool provablyWithin(const Size& size, const Size& extent) {
  return provablyNonNegative(size) && provablyLess(size, extent);
}

Size divideRest(const Size& rest, const Size& divisor) {
  if (rest == 0 || provablyWithin(rest, divisor)) return 0;
  if (rest.isConstant() && divisor.isConstant()) return rest / divisor;
  const Size variable = rest - rest.offset();
  if (const Size::Atom* inner = variable.atom(); inner != nullptr && inner->kind == Kind::Div) {
    return (inner->a + inner->b * rest.offset()) / (inner->b * divisor);
  }
  // (64 h + d) / 128 is h / 2 when d < 64.
  for (const Term& term : divisor.isConstant() ? rest.terms() : std::span<const Term>()) {
    const int64_t common = std::gcd(term.coefficient, divisor.offset());
    if (common == 1) continue;
    if (const auto [coarse, fine] = split(rest, {common, {}}); provablyWithin(fine, common)) {
      return coarse / (divisor.offset() / common);
    }
  }
  return atomic({Kind::Div, 0, rest, divisor});
}

std::string textOf(const Size::Atom& atom) {
  if (atom.isLeaf()) return fmt::format("{}{}", atom.kind == Kind::Symbol ? '#' : '$', atom.id);
  const char* name = atom.kind == Kind::Div ? "div" : atom.kind == Kind::Min ? "min" : "max";
  return fmt::format("{}({}, {})", name, atom.a.text(), atom.b.text());
}

void addLength(const Size& size, size_t& length) {
  for (const Term& term : size.terms()) {
    length += 1 + term.factors.size();
    if (length > kMaxSizeLength)
      fail(SOL_UNSUPPORTED, "a size's formula is past the limit of {} parts", kMaxSizeLength);
    for (const Size::Factor& factor : term.factors) {
      addLength(factor->a, length);
      addLength(factor->b, length);
    }
  }
}

}  // namespace

Size requireShort(Size size) {
  size_t length = 0;
  addLength(size, length);
  return size;
}

Size::Size(int64_t offset, std::vector<Term> terms) : offset_(offset) {
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return compareFactors(a, b) < 0; });
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      offset_ = checkedAdd(offset_, term.coefficient);
    } else if (!merged.empty() && compareFactors(merged.back(), term) == 0) {
      merged.back().coefficient = checkedAdd(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  // INT64_MIN cannot be negated, and division negates coefficients.
  if (std::ranges::count(merged, INT64_MIN, &Term::coefficient) > 0) fail(SOL_UNSUPPORTED, "a size overflows 64 bits");
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
}

Size::Size(Term term) : Size(0, {std::move(term)}) {}

Size Size::symbol(int id) { return atomic({Kind::Symbol, id, 0, 0}); }

Size Size::index(int id, const Size& extent) { return atomic({Kind::Index, id, extent, 0}); }

int64_t Size::constant() const {
  if (!isConstant()) fail(SOL_UNSUPPORTED, "the size {} is variable where a fixed one is needed", text());
  return offset_;
}

const Size::Atom* Size::atom() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors.front().get() : nullptr;
}

Size Size::substitute(const std::function<std::optional<Size>(const Atom&)>& replacement) const {
  const auto replace = [&](const Factor& factor) {
    if (factor->isLeaf()) return replacement(*factor).value_or(Size(Term{1, {factor}}));
    const Size a = factor->a.substitute(replacement);
    const Size b = factor->b.substitute(replacement);
    return factor->kind == Kind::Div ? a / b : factor->kind == Kind::Min ? min(a, b) : max(a, b);
  };
  Size sum = offset_;
  for (const Term& term : terms()) {
    Size product = term.coefficient;
    for (const Factor& factor : term.factors) product = product * replace(factor);
    sum = sum + product;
  }
  return sum;
}

int64_t Size::evaluate(std::span<const int64_t> symbols) const {
  return substitute([&](const Atom& atom) -> std::optional<Size> {
           if (atom.kind != Kind::Symbol || static_cast<size_t>(atom.id) >= symbols.size()) return std::nullopt;
           return symbols[atom.id];
         })
      .constant();
}

int64_t Size::nominal() const {
  return substitute([](const Atom&) { return Size(kNominalSymbol); }).constant();
}

bool Size::mentions(const std::function<bool(const Atom&)>& wanted) const {
  for (const Term& term : terms()) {
    for (const Factor& factor : term.factors) {
      if (factor->isLeaf() ? wanted(*factor) : factor->a.mentions(wanted) || factor->b.mentions(wanted)) return true;
    }
  }
  return false;
}

std::set<int> Size::symbols() const {
  std::set<int> found;
  mentions([&](const Atom& atom) {
    if (atom.kind == Kind::Symbol) found.insert(atom.id);
    return false;
  });
  return found;
}

std::string Size::text() const {
  std::string text;
  const auto append = [&](int64_t coefficient, std::vector<std::string> words) {
    std::string magnitude = std::to_string(coefficient).substr(coefficient < 0 ? 1 : 0);
    if (magnitude != "1" || words.empty()) words.insert(words.begin(), std::move(magnitude));
    if (coefficient < 0 || !text.empty()) text += text.empty() ? "-" : coefficient < 0 ? " - " : " + ";
    text += fmt::format("{}", fmt::join(words, "*"));
  };
  for (const Term& term : terms()) {
    std::vector<std::string> words;
    words.reserve(term.factors.size());
    for (const Factor& factor : term.factors) words.push_back(textOf(*factor));
    append(term.coefficient, std::move(words));
  }
  if (offset_ != 0 || text.empty()) append(offset_, {});
  return text;
}

Size operator+(const Size& a, const Size& b) {
  if (a.isConstant() || b.isConstant()) {
    Size sum = a.isConstant() ? b : a;
    sum.offset_ = checkedAdd(a.offset_, b.offset_);
    return sum;
  }
  std::vector<Term> terms = *a.terms_;
  terms.insert(terms.end(), b.terms_->begin(), b.terms_->end());
  return {checkedAdd(a.offset_, b.offset_), std::move(terms)};
}

Size operator*(const Size& a, const Size& b) {
  if (a.isConstant() && b.isConstant()) return checkedMul(a.offset_, b.offset_);
  if (a.terms().size() * b.terms().size() > kMostTermsOfProduct) {
    fail(SOL_UNSUPPORTED, "a product of sizes is past the limit of {} terms", kMostTermsOfProduct);
  }
  std::vector<Term> terms;
  for (const Term& x : a.terms()) {
    terms.push_back({checkedMul(x.coefficient, b.offset_), x.factors});
    for (const Term& y : b.terms()) {
      terms.push_back({checkedMul(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(terms.back().factors), before);
    }
  }
  for (const Term& y : b.terms()) terms.push_back({checkedMul(y.coefficient, a.offset_), y.factors});
  return {checkedMul(a.offset_, b.offset_), std::move(terms)};
}

std::strong_ordering operator<=>(const Size& a, const Size& b) {
  if (a.offset_ != b.offset_ || a.terms_ == b.terms_) return a.offset_ <=> b.offset_;
  const auto x = a.terms();
  const auto y = b.terms();
  return std::lexicographical_compare_three_way(x.begin(), x.end(), y.begin(), y.end(), [](auto& s, auto& t) {
    return s.coefficient != t.coefficient ? s.coefficient <=> t.coefficient : compareFactors(s, t);
  });
}

Size operator/(const Size& a, const Size& b) {
  if (b.isConstant()) {
    if (a.isConstant()) return floorQuotient(a.offset(), b.offset());
    if (b == 0) return a;
    if (b.offset() < 0) return (a * -1) / (b * -1);
  }
  if (a == b) return 1;
  if (!b.isConstant() && (b.offset() != 0 || b.terms().size() != 1)) return divideRest(a, b);
  const auto [quotient, rest] = split(a, b.isConstant() ? Term{b.offset(), {}} : b.terms().front());
  return quotient + divideRest(rest, b);
}

Size min(const Size& a, const Size& b) {
  if (provablyNonNegative(b - a)) return a;
  if (provablyNonNegative(a - b)) return b;
  return atomic({Kind::Min, 0, std::min(a, b), std::max(a, b)});
}

Size max(const Size& a, const Size& b) {
  if (provablyNonNegative(b - a)) return b;
  if (provablyNonNegative(a - b)) return a;
  return atomic({Kind::Max, 0, std::min(a, b), std::max(a, b)});
}

}  // namespace sol::ir
