#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace sol::ir {

// A symbolic integer: a tensor's size, or a position inside a kernel.
//
// It is kept as a polynomial in canonical form, so sizes that are equal as polynomials compare equal. There is no
// remainder atom: a % b is a - a / b * b, which lets an index that was split into coordinates add up to itself again.
class Size {
 public:
  struct Atom;
  using Factor = std::shared_ptr<const Atom>;
  struct Term {
    int64_t coefficient;
    std::vector<Factor> factors;  // Sorted, and never empty.
  };

  Size(int64_t value = 0) : offset_(value) {}  // NOLINT(google-explicit-constructor): a number is a size.
  explicit Size(Term term);

  // The variable dimension #id, which is at least 1.
  static Size symbol(int id);
  // A kernel's variable, from 0 up to but not including `extent`.
  static Size index(int id, const Size& extent);

  int64_t offset() const { return offset_; }
  std::span<const Term> terms() const { return terms_ ? std::span<const Term>(*terms_) : std::span<const Term>(); }

  bool isConstant() const { return !terms_; }
  // Fails for a size that is not constant.
  int64_t constant() const;
  // The atom that this size consists of, or null.
  const Atom* atom() const;

  // Replaces the symbols and indices for which `replacement` has a value.
  Size substitute(const std::function<std::optional<Size>(const Atom&)>& replacement) const;
  // The value when each #i is symbols[i].
  int64_t evaluate(std::span<const int64_t> symbols) const;
  // The value with every symbol at a fixed stand-in. Heuristics use it, so that no plan depends on one caller's sizes.
  int64_t nominal() const;
  // Whether `wanted` holds for any symbol or index in it.
  bool mentions(const std::function<bool(const Atom&)>& wanted) const;
  std::set<int> symbols() const;

  std::string text() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend std::strong_ordering operator<=>(const Size& a, const Size& b);
  friend bool operator==(const Size& a, const Size& b) { return (a <=> b) == 0; }

 private:
  Size(int64_t offset, std::vector<Term> terms);

  int64_t offset_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Size::Atom {
  enum class Kind : uint8_t { Symbol, Index, Div, Min, Max };
  Kind kind;
  int id = 0;  // Of a symbol or an index.
  Size a;      // The first operand, or an index's extent.
  Size b;

  bool isLeaf() const { return kind == Kind::Symbol || kind == Kind::Index; }
  friend std::strong_ordering operator<=>(const Atom&, const Atom&) = default;
};

inline Size operator-(const Size& a, const Size& b) { return a + b * -1; }
// Rounds down. A divisor that is not constant must not be negative.
Size operator/(const Size& a, const Size& b);
inline Size operator%(const Size& a, const Size& b) { return a - a / b * b; }
inline Size ceilDiv(const Size& a, const Size& b) { return (a + b - 1) / b; }
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);

// Fails for a size that is longer than kMaxSizeLength. A few steps can describe one that fills all memory.
Size requireShort(Size size);

// True if the size is never negative; false if it may be, or if that is too hard to tell.
bool provablyNonNegative(const Size& size);
inline bool provablyLess(const Size& a, const Size& b) { return provablyNonNegative(b - a - 1); }

}  // namespace sol::ir
