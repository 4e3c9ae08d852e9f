#include "ir/loop/series.h"

#include <cmath>
#include <numbers>

namespace sol::ir::loop {
namespace {

// 1 / (2 pi) in base 2^24.
constexpr auto kTurnDigits = std::to_array<int32_t>(
    {0x28be60, 0xdb9391, 0x054a7f, 0x09d5f4, 0x7d4d37, 0x7036d8, 0xa5664f, 0x10e410, 0x7f9458, 0xeaf7ae,
     0xf1586d, 0xc91b8e, 0x909374, 0xb80192, 0x4bba82, 0x746487, 0x3f877a, 0xc72c4a, 0x69cfba, 0x208d7d,
     0x4baed1, 0x213a67, 0x1c09ad, 0x17df90, 0x4e6475, 0x8e60d4, 0xce7d27, 0x2117e2, 0xef7e4a, 0x0ec7fe,
     0x25fff7, 0x816603, 0xfbcbc4, 0x62d682, 0x9b47db, 0x4d9fb3, 0xc9f2c2, 0x6dd3d1, 0x8fd9a7, 0x97fa8b,
     0x5d49ee, 0xb1faf9, 0x7c5ecf, 0x41ce7d, 0xe294a4, 0xba9afe});

bool isDouble(Value x) { return x.dtype() == DType::F64; }
int exponentBias(DType dtype) { return dtype == DType::F64 ? 1023 : 127; }
Value abs(Value x) { return compute(Op::Abs, {x}); }
Value signOf(Value x) { return select(less(x, number(x, 0)), number(x, -1), number(x, 1)); }

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
std::pair<Value, Value> ln2(Value like) {
  const double high = isDouble(like) ? 0x1.62e42feep-1 : 355.0 / 512;
  return {number(like, high), number(like, isDouble(like) ? 0x1.a39ef35793c76p-33 : std::numbers::ln2 - high)};
}

// Coefficients from the constant term up.
Value polynomial(Value x, const std::vector<double>& coefficients) {
  auto coefficient = coefficients.rbegin();
  Value sum = number(x, *coefficient);
  while (++coefficient != coefficients.rend()) sum = fma(sum, x, number(x, *coefficient));
  return sum;
}

// A power series in which coefficient i is `step(i)` times the one before, with a length for each precision.
Value series(Value x, int singleTerms, int doubleTerms, double first, double (*step)(double i)) {
  std::vector coefficients{first};
  for (int i = 1; i < (isDouble(x) ? doubleTerms : singleTerms); ++i) {
    coefficients.push_back(coefficients.back() * step(i));
  }
  return polynomial(x, coefficients);
}

// Between these, exp is a normal number or just infinite.
Value lowestNormalLog(Value like) { return number(like, isDouble(like) ? -707 : -86); }
Value overflowingLog(Value like) { return number(like, isDouble(like) ? 710 : 89); }

// Splits x into n ln 2 + r with |r| <= ln(2) / 2. The first result has n + `bias` in its low bits, and the second is r.
std::pair<Value, Value> reducedByLn2(Value x, int bias) {
  const Value rounder = number(x, std::ldexp(1.5, fractionBits(x.dtype())) + bias);
  const Value shifted = fma(x, number(x, std::numbers::log2e), rounder);
  const Value minusN = rounder - shifted;
  const auto [high, low] = ln2(x);
  return {shifted, fma(minusN, low, fma(minusN, high, x))};
}

// Two factors of e^x, for x in that range: 2 e^r and 2^(n - 1), because 2^n can overflow where the product does not.
std::pair<Value, Value> factorsOfExp(Value x) {
  const auto [shifted, r] = reducedByLn2(x, exponentBias(x.dtype()) - 1);
  // Taylor's series, or a minimax fit.
  const Value growth = isDouble(x)
                           ? series(r, 0, 14, 2, [](double i) { return 1 / i; })
                           : polynomial(r, {2, 1.99999941, 0.999982966, 0.333352752, 0.0837961946, 0.0165805678});
  return {growth, bitcast(bitsOf(shifted) << fractionBits(x.dtype()), x.dtype())};
}

bool approximates(Value x) { return !isDouble(x) && x.builder->conventions().approximates; }

Value approximate(Op op, Value x) { return x.builder->pure({Code::Approximate, x.dtype(), x.lanes(), {x.id}, op}); }

// 1 / ln 2 in two parts.
std::pair<Value, Value> log2e(Value like) {
  return {number(like, std::numbers::log2e), number(like, std::numbers::log2e - std::numbers::log2e_v<float>)};
}

// By the device's own 2^t. What rounding takes from t comes back as a factor.
Value approximateExp(Value x) {
  const auto [high, low] = log2e(x);
  const Value t = x * high;
  const Value lost =
      select(less(abs(x), number(x, 256)), fma(x, low, fma(x, high, compute(Op::Neg, {t}))), number(x, 0));
  return approximate(Op::Exp, t) * fma(lost, number(x, std::numbers::ln2), number(x, 1));
}

// 2^kGaussianScale e^(-x^2) is a normal float32 wherever erfc(x) is not 0.
constexpr int kGaussianScale = 40;

// That product, as 2^n 2^r with |r| <= 1/2. Its error grows as x^2, which spares the logarithm's second part.
Value scaledGaussian(Value x) {
  const Value square = x * x;
  if (approximates(x)) {
    const Value root = approximateExp(square * number(x, -0.5));
    return root * number(x, std::ldexp(1, kGaussianScale)) * root;
  }
  const Value rounder = number(x, 0x1.8p23 + kGaussianScale);
  const Value slope = number(x, -std::numbers::log2e);
  const Value shifted = fma(square, slope, rounder);
  const Value growth = polynomial(fma(square, slope, rounder - shifted),
                                  {1, 0.693147004, 0.240222424, 0.0555073395, 0.00967151206, 0.00132647064});
  const Value product = bitcast(bitsOf(growth) + (bitsOf(shifted) << 23), x.dtype());
  return select(less(number(x, 110), square), number(x, 0), product);
}

// x as 2^n m, with m within a factor of sqrt(2) of 1.
std::pair<Value, Value> exponentAndMantissa(Value x) {
  const int fraction = fractionBits(x.dtype());
  const Value subnormal = less(x, number(x, std::ldexp(1, 1 - exponentBias(x.dtype()))));
  const Value bits = bitsOf(select(subnormal, x * number(x, std::ldexp(1, fraction)), x));
  const Value exponent = (bits - bitsOf(number(x, std::numbers::sqrt2 / 2))) >> fraction;
  return {cast(cast(exponent, DType::I32), x.dtype()) - select(subnormal, number(x, fraction), number(x, 0)),
          bitcast(bits - (exponent << fraction), x.dtype())};
}

// 1 + x / 3 + x^2 / 5...
Value oddHarmonics(Value x, int singleTerms, int doubleTerms) {
  return series(x, singleTerms, doubleTerms, 1, [](double i) { return (2 * i - 1) / (2 * i + 1); });
}

// For x >= 0, erf x = 2 / sqrt(pi) x e^(-x^2) (1 + 2 x^2 / 3 + 4 x^4 / 15...), whose terms do not cancel.
Value erfNearZero(Value x) {
  return x * exp(compute(Op::Neg, {x * x})) *
         series(x * x, 12, 24, 2 * std::numbers::inv_sqrtpi, [](double i) { return 2 / (2 * i + 1); });
}

// For x >= 1, the trapezoidal rule on erfc x = x / pi e^(-x^2) * the integral of e^(-t^2) / (t^2 + x^2), less the
// residue of the pole at ix, where that is near enough to count.
Value erfcFarOut(Value x) {
  const double step = 0.5;
  x = compute(Op::Min, {x, number(x, 30)});
  Value sum = number(x, 0);
  for (int k = 13; k >= 0; --k) {
    const double square = k * step * k * step;
    sum =
        sum + number(x, std::exp(-square) * (k == 0 ? 1 : 2) * step / std::numbers::pi) / fma(x, x, number(x, square));
  }
  const Value residue = number(x, 2) / (exp(x * number(x, 2 * std::numbers::pi / step)) - number(x, 1));
  const Value counts = less(x, number(x, std::numbers::pi / step));
  return x * sum * exp(compute(Op::Neg, {x * x})) - select(counts, residue, number(x, 0));
}

Value nearest(Value x) { return compute(Op::Floor, {x + number(x, 0.5)}); }

// x / (2 pi), less a whole number, as the sum of two doubles. Each product with a digit is exact, so no size of x loses
// anything.
std::pair<Value, Value> turns(Value x) {
  Builder& b = *x.builder;
  const Value wide = cast(x, DType::F64);
  std::vector parts{wide};
  if (isDouble(x)) {
    parts[0] = bitcast(bitsOf(x) >> 26 << 26, DType::F64);
    parts.push_back(x - parts[0]);
  }
  const Value high = b.variable(splat(number(wide, 0), x.lanes()));
  const Value low = b.variable(splat(number(wide, 0), x.lanes()));
  // Knuth's two-sum, which keeps the rounding error.
  const auto add = [&](Value term) {
    const Value before = b.read(high);
    const Value sum = before + term;
    const Value taken = sum - before;
    b.assign(low, b.read(low) + ((before - (sum - taken)) + (term - taken)));
    b.assign(high, sum);
  };
  const auto addDigits = [&](int begin, int end, int scale) {
    for (int i = begin; i < end; ++i) {
      const Value digit = number(wide, std::ldexp(kTurnDigits.at(i), scale - 24 * (i + 1)));
      for (const Value part : parts) {
        // With at most 51 bits, it is never one of the odd numbers that adding a half would round up.
        const Value product = part * number(wide, std::ldexp(1, -scale)) * digit;
        add(product - nearest(product));
      }
    }
  };
  addDigits(0, 4, 0);
  const Value moderate = horizontal(Op::And, less(abs(x), number(x, 0x1p32)));
  b.branch(moderate, {}, [&] { addDigits(4, isDouble(x) ? static_cast<int>(kTurnDigits.size()) : 8, 128); });
  return {b.read(high), b.read(low)};
}

// An angle as a whole number of quarter turns, as i32, and the rest.
std::pair<Value, Value> reducedInDoubles(Value x) {
  const auto [high, low] = turns(x);
  const Value quarters = nearest(high * number(high, 4));
  const Value rest = (fma(quarters, number(high, -0.25), high) + low) * number(high, 2 * std::numbers::pi);
  return {cast(quarters, DType::I32), cast(rest, x.dtype())};
}

// The same for a float32 on a CPU. An angle of usual size needs only pi / 2 in three parts (Cody and Waite).
std::pair<Value, Value> reducedInSingles(Value x) {
  constexpr long double kQuarter = std::numbers::pi_v<long double> / 2;
  constexpr auto kHigh = static_cast<float>(kQuarter);
  constexpr auto kMiddle = static_cast<float>(kQuarter - kHigh);
  constexpr auto kLow = static_cast<float>(kQuarter - kHigh - kMiddle);
  Builder& b = *x.builder;
  const Value isUsual = less(abs(x), number(x, 0x1p14));
  const Value count = nearest(select(isUsual, x, number(x, 0)) * number(x, 2 * std::numbers::inv_pi));
  Value left = x;
  for (const float part : {kHigh, kMiddle, kLow}) left = fusedMultiplyAdd(count, number(x, -part), left);
  const Value quarters = b.variable(cast(count, DType::I32));
  const Value rest = b.variable(left);
  // No lane's result depends on its neighbours.
  b.branch(horizontal(Op::And, isUsual), {}, [&] {
    const auto [turned, angle] = reducedInDoubles(x);
    b.assign(quarters, select(isUsual, b.read(quarters), turned));
    b.assign(rest, select(isUsual, left, angle));
  });
  return {b.read(quarters), b.read(rest)};
}

// 64 bits of 1 / (2 pi), from `first` places after the point on. Those before the point are 0.
int64_t turnBits(int first) {
  uint64_t bits = 0;
  for (int place = first; place < first + 64; ++place)
    bits = bits << 1U | (place < 0 ? 0 : static_cast<uint64_t>(kTurnDigits.at(place / 24)) >> (23 - place % 24) & 1U);
  return static_cast<int64_t>(bits);
}

// The same for a float32 of at least 1/2, in integers (Payne and Hanek). It is m 2^e, so only the bits of 1 / (2 pi)
// from place e on add anything but whole turns.
std::pair<Value, Value> reducedInIntegers(Value x) {
  Builder& b = *x.builder;
  const auto wide = [&](int64_t value) { return b.integer(DType::U64, value); };
  const Value bits = cast(bitsOf(abs(x)), DType::U64);
  const Value mantissa = (bits & wide(0x7fffff)) | wide(0x800000);
  const Value start = compute(Op::Max, {bits >> 23, wide(86)}) - wide(86);  // e + 64
  const auto word = [&](int further) {
    Value chosen = wide(turnBits(64 * (further + 1)));
    for (const int i : {1, 0})
      chosen = select(equal(start >> 6, wide(i)), wide(turnBits(64 * (further + i - 1))), chosen);
    return chosen;
  };
  const auto window = [&](int further) {
    const Value shift = start & wide(63);
    return compute(Op::ShiftLeft, {word(further), shift}) |
           compute(Op::ShiftRight, {word(further + 1) >> 1, wide(63) - shift});
  };
  const Value size = mantissa * window(0) + (mantissa * (window(1) >> 32) >> 32);
  const Value fraction = select(less(x, number(x, 0)), wide(0) - size, size);  // Of a turn, in units of 2^-64.
  const Value quarters = (fraction + wide(int64_t{1} << 61)) >> 62;
  const Value rest = cast(cast(fraction - (quarters << 62), DType::I64), x.dtype());
  return {cast(quarters, DType::I32), fma(rest, number(x, 2 * std::numbers::pi * 0x1p-64), x * number(x, 0))};
}

// sin(x + phase * pi / 2), by Taylor's series about the nearest quarter turn.
Value sine(Value x, int phase) {
  const auto reduced = x.builder->conventions().simt ? reducedInIntegers : reducedInSingles;
  const auto [turned, rest] = isDouble(x) ? reducedInDoubles(x) : reduced(x);
  const Value isSmall = less(abs(x), number(x, 0.75));
  const Value quarters = select(isSmall, number(turned, 0), turned);
  const Value angle = select(isSmall, x, rest);
  const Value odd = angle * series(angle * angle, 5, 9, 1, [](double i) { return -1 / (2 * i * (2 * i + 1)); });
  const Value even = series(angle * angle, 6, 9, 1, [](double i) { return -1 / (2 * i * (2 * i - 1)); });
  const Value quadrant = quarters + number(quarters, phase);
  const auto hasBit = [&](int bit) { return cast(quadrant & number(quadrant, bit), DType::Bool); };
  const Value size = select(hasBit(1), even, odd);
  return select(hasBit(2), compute(Op::Neg, {size}), size);
}

}  // namespace

// 2^n e^r with |r| <= ln(2) / 2, and Taylor's series for e^r.
Value exp(Value x) {
  if (approximates(x)) return approximateExp(x);
  const DType dtype = x.dtype();
  const auto powerOfTwo = [&](Value n) {
    return bitcast((n + number(n, exponentBias(dtype))) << fractionBits(dtype), dtype);
  };
  // Masked attention is full of -inf, and underflow is slow on some processors: go round it.
  const Value vanishes = less(x, number(x, isDouble(x) ? -746 : -104));
  x = select(vanishes, number(x, 0), compute(Op::Min, {x, overflowingLog(x)}));
  const auto [shifted, r] = reducedByLn2(x, 0);
  const Value growth = series(r, 8, 14, 1, [](double i) { return 1 / i; });
  // In two factors, because 2^n alone can be out of range where the result is not.
  const Value exponent = bitsOf(shifted) - bitsOf(number(x, std::ldexp(1.5, fractionBits(dtype))));
  const Value half = exponent >> 1;
  return select(vanishes, number(x, 0), growth * powerOfTwo(half) * powerOfTwo(exponent - half));
}

Value ratio(Value a, Value b) { return approximates(b) ? a * approximate(Op::Div, b) : a / b; }

Value expPlusOne(Value x) {
  if (approximates(x)) return approximateExp(x) + number(x, 1);
  const auto [growth, power] =
      factorsOfExp(compute(Op::Max, {compute(Op::Min, {x, overflowingLog(x)}), lowestNormalLog(x)}));
  return fma(growth, power, number(x, 1));
}

Value flushedExpOfNegative(Value x) {
  if (approximates(x)) return approximateExp(x);
  const auto [growth, power] = factorsOfExp(compute(Op::Max, {x, lowestNormalLog(x)}));
  return select(less(x, lowestNormalLog(x)), number(x, 0), growth * power);
}

// n ln 2 + ln m with m within a factor of sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
Value log(Value x) {
  const auto [n, m] = exponentAndMantissa(x);
  const Value s = (m - number(x, 1)) / (m + number(x, 1));
  const auto [high, low] = ln2(x);
  const Value finite = fma(n, high, fma(n, low, (s + s) * oddHarmonics(s * s, 5, 11)));
  const Value notPositive = select(equal(x, number(x, 0)), number(x, -HUGE_VAL), number(x, NAN));
  return select(less(number(x, 0), x), select(less(x, number(x, HUGE_VAL)), finite, x), notPositive);
}

// 2^(y log2 x), with the logarithm as a sum of two floats, because the exponent magnifies its error. A small whole
// power of a whole number is a product instead, so that 10^2 is exactly 100.
Value power(Value x, Value y) {
  const auto minus = [](Value a) { return compute(Op::Neg, {a}); };
  const Value one = number(x, 1);
  const auto [n, m] = exponentAndMantissa(x);
  const Value below = m + one;
  const Value s = (m - one) / below;
  const Value lost = (fma(minus(s), below, m - one) - s * (m - (below - one))) / below;
  // ln m is s + s + tail.
  const Value tail =
      (lost + lost) * fma(s, s, one) + s * s * s * polynomial(s * s, {2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11});
  const auto [high, low] = log2e(x);
  const Value main = (s + s) * high;
  const Value rough = n + main;
  const Value rest = (n - rough + main) + fma(tail, high, fma(s + s, low, fma(s + s, high, minus(main))));
  const Value logarithm = rough + rest;
  const Value t = y * logarithm;
  const Value whole = nearest(t);
  const Value fraction = (t - whole) + fma(y, rough - logarithm + rest, fma(y, logarithm, minus(t)));
  const Value isOrdinary = less(number(x, 0), x) & less(x, number(x, HUGE_VAL)) & less(abs(t), number(x, 250));
  const Value exponent = cast(select(isOrdinary, whole, number(x, 0)), DType::I32);
  const auto powerOfTwo = [&](Value k) { return bitcast((k + number(k, 127)) << 23, DType::F32); };
  const Value scale = powerOfTwo(exponent >> 1);
  const Value growth = exp(select(isOrdinary, fraction * number(x, std::numbers::ln2), y * log(x)));
  const Value general = growth * scale * powerOfTwo(exponent - (exponent >> 1));

  const auto isWhole = [](Value a) { return equal(compute(Op::Floor, {a}), a); };
  const Value isProduct = isWhole(x) & isWhole(y) & less(number(x, 0), y) & less(y, number(x, 32));
  const Value count = cast(select(isProduct, y, number(x, 0)), DType::I32);
  Value product = one;
  for (int bit = 0; bit < 5; ++bit, x = x * x)
    product = select(cast(count & number(count, 1 << bit), DType::Bool), product * x, product);
  return select(isProduct & less(product, number(x, 0x1p24)), product, general);
}

// Near 0, where the form with exp would cancel, Lambert's continued fraction.
Value tanh(Value x) {
  using Terms = std::vector<double>;
  constexpr double kScale = 34459425;
  const Terms odd = isDouble(x) ? Terms{1, 4729725 / kScale, 135135 / kScale, 990 / kScale, 1 / kScale}
                                : Terms{1, 105. / 945, 1. / 945};
  const Terms even = isDouble(x) ? Terms{1, 16216200 / kScale, 945945 / kScale, 13860 / kScale, 45 / kScale}
                                 : Terms{1, 420. / 945, 15. / 945};
  const Value small = less(abs(x), number(x, 0.75));
  if (approximates(x)) {
    const Value grown = approximate(Op::Exp, abs(x) * number(x, 2 * std::numbers::log2e)) + number(x, 1);
    const Value inverse = approximate(Op::Div, select(small, polynomial(x * x, even), grown));
    return select(small, x * polynomial(x * x, odd) * inverse, signOf(x) * fma(inverse, number(x, -2), number(x, 1)));
  }
  const auto [growth, power] = factorsOfExp(compute(Op::Min, {abs(x) + abs(x), number(x, 40)}));
  const Value above = select(small, x * polynomial(x * x, odd), signOf(x) * fma(growth, power, number(x, -1)));
  return above / select(small, polynomial(x * x, even), fma(growth, power, number(x, 1)));
}

Value erf(Value x) {
  if (isDouble(x)) {
    return select(less(abs(x), number(x, 1)), erfNearZero(x), signOf(x) * (number(x, 1) - erfcFarOut(abs(x))));
  }
  // A minimax rational fit of erf(x) / x in x^2, up to where erf rounds to 1.
  const Value z = x * x;
  const Value above =
      polynomial(z, {1.12837915, 0.190406753, 0.0527487653, 0.00376563029, 0.000284883201, 2.05008743e-06});
  const Value below = polynomial(z, {1, 0.502076332, 0.114109234, 0.0149692433, 0.00116253906, 3.80917414e-05});
  return select(less(number(x, 3.92 * 3.92), z), signOf(x), ratio(x * above, below));
}

Value erfc(Value x) {
  if (!isDouble(x)) {
    // A minimax fit of e^(x^2) erfc(x) / t in t = 1 / (1 + x / 2.5), up to where erfc vanishes. Its error may grow as
    // x^2 + 1, since the rounding of x^2 has that effect too.
    const Value t = ratio(number(x, 2.5), abs(x) + number(x, 2.5));
    std::vector fit{0.225235954,  0.233018026, 0.156701878,  0.362999588,
                    -0.302227885, 0.618713558, -0.361951858, 0.0675106943};
    for (double& coefficient : fit) coefficient = std::ldexp(coefficient, -kGaussianScale);
    const Value tail = t * polynomial(t, fit) * scaledGaussian(x);
    return select(less(x, number(x, 0)), number(x, 2) - tail, tail);
  }
  const Value tail = erfcFarOut(abs(x));
  return select(less(abs(x), number(x, 0.75)), number(x, 1) - erfNearZero(x),
                select(less(x, number(x, 0)), number(x, 2) - tail, tail));
}

Value sin(Value x) { return sine(x, 0); }
Value cos(Value x) { return sine(x, 1); }

// Turns the angle by an eighth or a quarter, to within a sixteenth of zero, and takes Gregory's series.
Value atan(Value x) {
  const Value one = number(x, 1);
  const Value steep = less(number(x, std::numbers::sqrt2 + 1), abs(x));
  const Value shallow = less(abs(x), number(x, std::numbers::sqrt2 - 1));
  const Value t = select(steep, number(x, -1), abs(x) - one) / select(steep, abs(x), abs(x) + one);
  const Value rest = select(shallow, x, t);
  const Value small = rest * oddHarmonics(compute(Op::Neg, {rest * rest}), 9, 21);
  const Value turned = select(steep, number(x, std::numbers::pi / 2), number(x, std::numbers::pi / 4));
  return select(shallow, small, signOf(x) * (turned + small));
}

}  // namespace sol::ir::loop
