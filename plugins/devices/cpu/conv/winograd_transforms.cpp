#include "plugins/devices/cpu/conv/winograd_transforms.h"

#include <cmath>

namespace sol::cpu {
namespace {

constexpr size_t kNoPair = SIZE_MAX;

Value scaled(Value x, double factor, Value plus) { return fma(x, number(x, factor), plus); }

// The coefficients, from the lowest, of the polynomial in z^2 that is 0 at all pairs but one.
std::vector<double> vanishing(std::span<const double> pairs, size_t spared) {
  std::vector<double> coefficients{1};
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    if (pair == spared) continue;
    coefficients.insert(coefficients.begin(), 0);
    for (size_t i = 0; i + 1 < coefficients.size(); ++i)
      coefficients[i] -= pairs[pair] * pairs[pair] * coefficients[i + 1];
  }
  return coefficients;
}

// Weights every other input from `first` on. The highest coefficient is 1.
Value weighted(const Line& x, size_t first, const std::vector<double>& coefficients) {
  size_t i = coefficients.size() - 1;
  Value sum = x[first + 2 * i];
  while (i-- > 0) sum = scaled(x[first + 2 * i], coefficients[i], sum);
  return sum;
}

double valueAt(const std::vector<double>& coefficients, double point) {
  double sum = 0;
  for (size_t i = 0; i < coefficients.size(); ++i) sum += coefficients[i] * std::pow(point, 2 * i);
  return sum;
}

}  // namespace

Line WinogradPoints::evaluated(const Line& taps) const {
  Line out{taps.front()};
  for (const double point : pairs) {
    Value even = taps[0];
    Value odd = taps[1];
    for (size_t i = 2; i < taps.size(); ++i) {
      Value& part = i % 2 == 0 ? even : odd;
      part = scaled(taps[i], std::pow(point, i - i % 2), part);
    }
    out.insert(out.end(), {scaled(odd, point, even), scaled(odd, -point, even)});
  }
  out.push_back(taps.back());
  return out;
}

Line WinogradPoints::spread(const Line& x) const {
  Line out{weighted(x, 0, vanishing(pairs, kNoPair))};
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const Value even = weighted(x, 2, vanishing(pairs, pair));
    const Value odd = weighted(x, 1, vanishing(pairs, pair));
    out.insert(out.end(), {scaled(odd, pairs[pair], even), scaled(odd, -pairs[pair], even)});
  }
  out.push_back(weighted(x, 1, vanishing(pairs, kNoPair)));
  return out;
}

Line WinogradPoints::interpolated(const Line& products, int count) const {
  Line out;
  for (int i = 0; i < count; ++i) {
    std::vector<std::pair<Value, double>> terms;
    if (i == 0) terms.emplace_back(products.front(), 1 / vanishing(pairs, kNoPair).front());
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      const Value plus = products[1 + 2 * pair];
      const Value minus = products[2 + 2 * pair];
      const double point = pairs[pair];
      terms.emplace_back(i % 2 == 0 ? plus + minus : plus - minus,
                         std::pow(point, i) / (2 * point * point * valueAt(vanishing(pairs, pair), point)));
    }
    const auto [first, factor] = terms.front();
    Value sum = i == count - 1 ? scaled(first, factor, products.back()) : first * number(first, factor);
    for (const auto& [x, weight] : std::span(terms).subspan(1)) sum = scaled(x, weight, sum);
    out.push_back(sum);
  }
  return out;
}

bool suitsSquareTiles(const Site& site, const Size& channels) {
  const Node& node = site.node();
  if (!site.machine.mayTransform || node.type.rank() != 4 || node.type.dtype != DType::F32) return false;
  const ir::Window window = windowOf(site.kernel, node);
  const bool suitsWindow = (window.extents == Shape{3, 3} || window.extents == Shape{5, 5}) &&
                           window.strides == Shape{1, 1} && window.dilations == Shape{1, 1};
  return suitsWindow && channels.isConstant() && channels.constant() >= kFewestTiledChannels;
}

void bothWays(int side, const std::function<Value(int y, int x)>& source,
              const std::function<Line(const Line&)>& transform,
              const std::function<void(int y, int x, Value value)>& sink) {
  std::vector<Line> columns;
  for (int x = 0; x < side; ++x) {
    Line column;
    for (int y = 0; y < side; ++y) column.push_back(source(y, x));
    columns.push_back(transform(column));
  }
  for (int y = 0; y < std::ssize(columns.front()); ++y) {
    Line row;
    for (const Line& column : columns) row.push_back(column[y]);
    row = transform(row);
    for (int x = 0; x < std::ssize(row); ++x) sink(y, x, row[x]);
  }
}

}  // namespace sol::cpu
