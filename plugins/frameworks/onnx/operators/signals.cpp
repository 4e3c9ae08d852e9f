// Window functions, mel filters, and Fourier transforms as matmuls.
#include <numbers>

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// The longest transform. A longer one would need an FFT.
constexpr int64_t kLongest = 8192;

Value window(Call& c, std::initializer_list<double> terms) {
  const Size size = usable(c, {c.sizeIn(0)})[0];
  const Value period = c.count(size - (c.flag("periodic", true) ? 0 : 1), DType::F64);
  const Value angle = cast(ramp(c.graph, size), DType::F64) * (2 * std::numbers::pi) / period;
  Value sum = number(angle, 0);
  for (int order = 0; const double term : terms) sum = sum + cosine(angle * order++) * term;
  return cast(sum, c.dtype("output_datatype", DType::F32));
}

// The phase of a negative real bin is pi or -pi, by the sign of its imaginary part, which ought to be 0. Unless the
// length is a power of 2, ONNX Runtime's rounding makes it pi, and vocoders that read phases sound different otherwise.
// So those transforms are turned back by an angle that is far below their rounding error.
Value lagOf(Call& c, const Size& length) {
  const Value count = extent(c.graph, length);
  return select(equal(count & (count - 1), 0), 0, scalarOf(c.graph, DType::F64, 0x1p-44));
}

// Along the last dimension but one. The last holds the real part, and may hold the imaginary one.
Value transform(Call& c, Value x, const Size& length, bool inverse, bool onesided) {
  require(c.sizes.less(0, length) && !c.sizes.less(kLongest, length), "its length is not from 1 to 8192");
  const int axis = x.rank() - 2;
  const Size bins = onesided ? length / 2 + 1 : length;
  const Size read = inverse ? bins : length;
  x = padAxis(x, axis, 0, read, number(x, 0));
  const Value source = ramp(c.graph, read, 0, 2);
  const Value turns = source * ramp(c.graph, inverse ? length : bins, 1, 2);
  Value angle = cast(binary(Op::Rem, turns, extent(c.graph, length)), DType::F64) *
                ((inverse ? 2 : -2) * std::numbers::pi) / c.count(length, DType::F64);
  if (!inverse) angle = angle - lagOf(c, length);
  const bool givesReal = inverse && onesided;
  const auto times = [&](int part, Value wave) {
    // In half of a spectrum, each bin but the zero and the Nyquist frequency stands for its mirror image too.
    if (givesReal) wave = select(equal(source, 0) | equal(source * 2, extent(c.graph, length)), wave, wave * 2);
    return matmul(c.sizes, take(x, axis + 1, part), cast(wave, x.dtype()));
  };
  Value real = times(0, cosine(angle));
  Value imaginary = times(0, sine(angle));
  if (!c.sizes.equal(x.shape().back(), 1)) {
    real = real - times(1, sine(angle));
    imaginary = imaginary + times(1, cosine(angle));
  }
  if (givesReal) return withAxis(real, axis + 1) / c.count(length, x.dtype());
  const Value both = ir::concat({withAxis(real, axis + 1), withAxis(imaginary, axis + 1)}, axis + 1);
  return inverse ? both / c.count(length, x.dtype()) : both;
}

Value fourier(Call& c) {
  const int rank = c[0].rank();
  const int axis = wrapped(c.given(2) ? c.integerIn(2) : c.integer("axis", c.version < 20 ? 1 : -2), rank);
  const bool inverse = c.flag("inverse");
  const bool onesided = c.flag("onesided");
  const Size size = c[0].shape()[axis];
  const Size length = c.given(1) ? c.sizeIn(1) : inverse && onesided ? (size - 1) * 2 : size;
  return transpose(transform(c, transpose(c[0], axis, rank - 2), length, inverse, onesided), axis, rank - 2);
}

Value shortTime(Call& c) {
  const int64_t step = c.integerIn(1);
  const Value x = c[0].rank() == 2 ? withAxis(c[0], 2) : c[0];  // ONNX Runtime takes that for a real signal.
  require(step > 0 && x.rank() == 3, "it needs a positive step, and two or three dimensions");
  const Size length = c.given(3) ? c.sizeIn(3) : c.given(2) ? c[2].shape()[0] : x.shape()[1];
  const Size count = usable(c, {(x.shape()[1] - length) / step + 1, length})[0];
  Value frames = transpose(patches(x, 1, {length, step, 1, 0}, count, number(x, 0)), 1, 2);
  if (c.given(2)) frames = c.binary(Op::Mul, frames, withAxis(c[2], 1));
  return transform(c, frames, length, false, c.flag("onesided", true));
}

// Triangles whose corners are evenly spaced on the mel scale, and rounded down to whole bins.
Value melWeights(Call& c) {
  c.narrows = false;
  const Shape sizes = usable(c, {c.sizeIn(0), c.sizeIn(1)});
  const Size& filters = sizes[0];
  const auto scalarAt = [&](size_t operand) { return cast(reshape(c[operand], {}), DType::F64); };
  const Value lowest = log1p(scalarAt(3) / 700);
  const Value step = (log1p(scalarAt(4) / 700) - lowest) / c.count(filters + 2, DType::F64);
  const Value hertz = expm1(cast(ramp(c.graph, filters + 2), DType::F64) * step + lowest) * 700;
  const Value corners = floor(hertz * c.count(sizes[1] + 1, DType::F64) / scalarAt(2));
  const Value left = slice(corners, 0, 0, filters);
  const Value centre = slice(corners, 0, 1, filters);
  const Value right = slice(corners, 0, 2, filters);
  const Value bin = cast(ramp(c.graph, sizes[1] / 2 + 1, 0, 2), DType::F64);
  const Value slope =
      select(less(bin, centre), (bin - left) / larger(centre - left, 1), (right - bin) / larger(right - centre, 1));
  return cast(select(equal(bin, centre), 1, larger(slope, 0)), c.dtype("output_datatype", DType::F32));
}

}  // namespace

void addSignals(Operators& table) {
  table.define("HannWindow", [](Call& c) { return window(c, {0.5, -0.5}); }, {.needs = {0}});
  table.define("BlackmanWindow", [](Call& c) { return window(c, {0.42, -0.5, 0.08}); }, {.needs = {0}});
  const auto hamming = [](Call& c) {
    return c.version < 29 ? window(c, {25.0 / 46, -21.0 / 46})
                          : window(c, {c.real("alpha", 0.54), -c.real("beta", 0.46)});
  };
  table.define("HammingWindow", hamming, {.needs = {0}});
  table.define("MelWeightMatrix", melWeights, {.needs = {0, 1}});
  table.define("DFT", fourier, {.needs = {1, 2}});
  table.define("STFT", shortTime, {.needs = {1, 3}});
}

}  // namespace sol::onnx
