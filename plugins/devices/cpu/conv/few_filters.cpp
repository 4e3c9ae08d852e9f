// Convolution of a channels-last (NHWC) input by very few filters, such as the last layer of a vocoder or of a
// segmentation network. They would leave most lanes of the GEMM idle, so here the lanes run along the channels.
//
//   copy the filters to scratch memory, with each tap's channels together
//   for each vector of pixels along a line of the output, and each filter
//     for each tap and each vector of channels: multiply and add, into one accumulator for each pixel
//     transpose the accumulators and add them up, which gives the vector of pixels
#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {
namespace {

constexpr int64_t kMostFilters = 4;
constexpr int64_t kLongestSum = 1 << 14;

class FewFilters {
 public:
  FewFilters(Builder& b, const Site& site)
      : b_(b),
        c_(site),
        machine_(site.machine),
        window_(windowOf(site.kernel, site.node())),
        out_(site.node().type.shape),
        lanes_(machine_.isa.lanes),
        tapFloats_(ceilDiv(c_.channels(), lanes_) * lanes_) {}

  Grid emit() {
    Shape units = out_;
    units[1] = 1;
    units.back() = ceilDiv(out_.back(), lanes_);
    const Size total = product(units);
    const Size tasks = threadsFor(machine_, total * c_.n() * c_.k());
    const Size task = taskIndex(b_, tasks);
    copyFilters();
    b_.loop(boundary(b_, task, tasks, total), boundary(b_, task + 1, tasks, total), 1, [&](const Size& unit) {
      Shape at = unflatten(unit, units);
      for (size_t i = 0; i < at.size(); ++i) at[i] = units[i] == 1 ? 0 : b_.name(at[i], units[i]);
      at.back() = at.back() * lanes_;
      b_.loop(c_.n(), [&](const Size& filter) {
        at[1] = filter;
        vectorOfPixels(at);
      });
    });
    return {tasks, c_.n() * product(c_.taps()) * tapFloats_};
  }

 private:
  Size slotOf(const Size& filter, const Shape& tap, const Size& channel) const {
    return (filter * product(c_.taps()) + flatten(tap, c_.taps())) * tapFloats_ + channel;
  }

  void forEachTerm(
      const std::function<void(const Shape&, const Size& channel, const Size& first, const Lanes&)>& body) {
    b_.loop(product(c_.taps()), [&](const Size& number) {
      b_.loop(0, c_.channels(), lanes_, [&](const Size& start) {
        withVector(b_, start, c_.channels(), lanes_, [&](const Size& channel, const Size& first, const Lanes& lanes) {
          body(unflatten(number, c_.taps()), channel, first, lanes);
        });
      });
    });
  }

  void copyFilters() {
    b_.loop(c_.n(), [&](const Size& filter) {
      forEachTerm([&](const Shape& tap, const Size& channel, const Size& first, const Lanes& lanes) {
        storeScratch(b_, slotOf(filter, tap, first), splat(c_.weight(b_, 0, filter, channel, tap, lanes), lanes_));
      });
    });
  }

  // Whether all the windows of a vector of pixels lie in the input.
  Value isInner(const Shape& corner) const {
    const Shape& in = c_.kernel()[c_.node().operands[0]].type.shape;
    Value inner = b_.less(corner.back() + lanes_ - 1, out_.back());
    for (size_t i = 0; i < window_.extents.size(); ++i) {
      const Size last = corner[i + 2] + (i + 3 == corner.size() ? lanes_ - 1 : 0);
      inner = inner & b_.less(-1, window_.source(i, corner[i + 2], 0)) &
              b_.less(window_.source(i, last, window_.extents[i] - 1), in[i + 2]);
    }
    return inner;
  }

  void accumulate(const std::vector<Value>& sums, const Shape& corner, bool checked) {
    forEachTerm([&](const Shape& tap, const Size& channel, const Size& first, const Lanes& lanes) {
      const Value weights = loadScratch(b_, slotOf(corner[1], tap, first), lanes_);
      for (int pixel = 0; pixel < lanes_; ++pixel) {
        Shape at = corner;
        at[1] = channel;
        at.back() = at.back() + pixel;
        Lanes live = lanes;
        if (checked) {
          at.back() = b_.name(min(at.back(), out_.back() - 1), out_.back());
          std::tie(at, live) = windowSource(b_, c_.kernel(), c_.node(), at, tap, lanes);
        } else {
          for (size_t i = 0; i < tap.size(); ++i) at[i + 2] = window_.source(i, at[i + 2], tap[i]);
        }
        const Value input = live.fill(elementOf(b_, c_.kernel(), c_.node().operands[0], at, live), b_.real(0));
        b_.assign(sums[pixel], fma(splat(input, lanes_), weights, b_.read(sums[pixel])));
      }
    });
  }

  void vectorOfPixels(Shape corner) {
    std::vector<Value> sums(lanes_);
    for (Value& sum : sums) sum = b_.variable(splat(b_.real(0), lanes_));
    b_.branch(isInner(corner), [&] { accumulate(sums, corner, false); }, [&] { accumulate(sums, corner, true); });
    for (Value& sum : sums) sum = b_.read(sum);
    sums = transposed(sums);
    for (int half = lanes_ / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] = sums[i] + sums[i + half];
    }
    withVector(b_, Size(corner.back()), out_.back(), lanes_, [&](const Size& x, const Size&, const Lanes& lanes) {
      corner.back() = x;
      writeOutput(b_, c_.kernel(), corner, lanes, sums.front());
    });
  }

  Builder& b_;
  const Contraction c_;
  const Machine& machine_;
  const ir::Window window_;
  const Shape& out_;
  const int lanes_;
  const Size tapFloats_;
};

Grid lower(Builder& b, const Site& site, const Schedule& /*schedule*/) { return FewFilters(b, site).emit(); }

bool matches(const Site& site) {
  if (site.node().op != Op::Conv) return false;
  const Contraction c(site);
  const int lanes = site.machine.isa.lanes;
  const bool isNarrow = c.batches() == 1 && provablyLess(c.n(), kMostFilters + 1) && provablyLess(c.k(), kLongestSum);
  if (!isNarrow || !provablyLess(lanes / 2, c.channels()) || provablyLess(site.node().type.shape.back(), lanes))
    return false;
  // For each filter and pixel, adding up the lanes costs as much as eight multiply-adds.
  const Size steps = c.n() * (ceilDiv(c.channels(), lanes) * product(c.taps()) + 8);
  return provablyLess(steps, c.k()) && c.inputLiesAlongChannels(lanes);
}

}  // namespace

extern constexpr KernelKind kFewFilters{matches, lower};

}  // namespace sol::cpu
