// The gradient of a depthwise convolution's weights from channels-last operands: dW[channel][tap] is the sum over the
// pixels of dY[pixel][channel] * X[pixel + tap][channel]. Vector lanes run along the channels.
//
//   for each task's part of the batch and block of channels
//     for each box of pixels, which is a partial sum
//       copy both operands (pixel_box.h)
//       for each vector of channels: walk over the box, with an accumulator in a register for each of several taps
//     transpose the sums, a square at a time, and apply the epilogue
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/gradient/pixel_box.h"

namespace sol::cpu {
namespace {

// With these, both copies of a box take about half of the L2 cache of a processor with such vectors.
constexpr int64_t kBoxPixels = 256;
constexpr int64_t kMostVectors = 12;
constexpr int64_t kMostTaps = 1024;

class DepthwiseGradient {
 public:
  DepthwiseGradient(Builder& b, const Site& site)
      : b_(b),
        c_(site),
        machine_(site.machine),
        lanes_(machine_.isa.lanes),
        window_(c_.node().type.shape.begin() + 2, c_.node().type.shape.end()),
        taps_(product(window_).constant()),
        channels_(ir::ConvView{c_.node()}.groups()),
        vectors_(ceilDiv(channels_, lanes_).constant()),
        mostVectors_(std::min(vectors_, std::max<int64_t>(kMostVectors / strides(), 1))),
        box_(b, c_, lanes_, {kBoxPixels, mostVectors_ * lanes_, mostVectors_, 1}),
        sums_(b.name(box_.scratchFloats())),
        square_(sums_ + mostVectors_ * taps_ * lanes_) {}

  Grid emit() {
    const Size parts = ir::ConvView{c_.node()}.parts();
    const Size threads = ceilDiv(threadsFor(machine_, parts * vectors_ * taps_ * c_.k()), max(parts, 1));
    const Size blocks = min(ceilDiv(ir::ceilDiv(vectors_, mostVectors_), threads) * threads, vectors_);
    const Shape grid{b_.name(parts), b_.name(blocks)};
    const Shape own = unflatten(taskIndex(b_, parts * blocks), grid);
    const Size part = b_.name(own[0], parts);
    const Size first = boundary(b_, own[1], grid[1], vectors_) * lanes_;
    const Size vectors = b_.name(boundary(b_, own[1] + 1, grid[1], vectors_) - first / lanes_);
    const Size count = channels_ % lanes_ == 0 ? vectors * lanes_ : b_.name(min(vectors * lanes_, channels_ - first));

    b_.loop(0, square_ - sums_, lanes_, [&](const Size& i) { storeScratch(b_, sums_ + i, splat(b_.real(0), lanes_)); });
    box_.forEach(part, {first, count}, {first, count},
                 [&](const Shape& counts) { b_.loop(vectors, [&](const Size& vector) { addBox(counts, vector); }); });
    b_.loop(vectors, [&](const Size& vector) {
      write(vector, part * channels_ + first + vector * lanes_, b_.name(min(count - vector * lanes_, lanes_)));
    });
    return {parts * blocks, box_.scratchFloats() + (square_ - sums_) + lanes_ * lanes_};
  }

 private:
  int64_t strides() const { return product(windowOf(c_.kernel(), c_.node()).strides).constant(); }
  Size sumAt(const Size& vector, const Size& tap) const { return sums_ + (vector * taps_ + tap) * lanes_; }

  void forEachPixel(const Shape& counts, Shape pixel, const std::function<void(const Shape&)>& body) {
    if (pixel.size() == counts.size()) return body(pixel);
    pixel.emplace_back();
    b_.loop(counts[pixel.size() - 1], [&](const Size& i) {
      pixel.back() = i;
      forEachPixel(counts, pixel, body);
    });
  }

  void addBox(const Shape& counts, const Size& vector) {
    const Size rounds = ir::ceilDiv(taps_, machine_.isa.registers - 4);
    const auto together = static_cast<int>(ceilDiv(taps_, rounds).constant());
    for (int done = 0; done < taps_; done += together) {
      std::vector<Value> sums(std::min<int64_t>(together, taps_ - done));
      for (Value& sum : sums) sum = b_.variable(splat(b_.real(0), lanes_));
      forEachPixel(counts, {}, [&](const Shape& pixel) {
        const Value gradient = loadScratch(b_, box_.gradientAt(vector, pixel), lanes_);
        const Size corner = b_.name(box_.channelOffset(vector * lanes_) + box_.pixelOffset(pixel));
        for (int i = 0; i < std::ssize(sums); ++i) {
          const Value input = loadScratch(b_, corner + box_.tapOffset(unflatten(done + i, window_)), lanes_);
          b_.assign(sums[i], fma(input, gradient, b_.read(sums[i])));
        }
      });
      for (int i = 0; i < std::ssize(sums); ++i) {
        const Size slot = sumAt(vector, done + i);
        storeScratch(b_, slot, loadScratch(b_, slot, lanes_) + b_.read(sums[i]));
      }
    }
  }

  void write(const Size& vector, const Size& firstFilter, const Size& filters) {
    b_.loop(0, taps_, lanes_, [&](const Size& done) {
      const std::vector<Value> square = transposed(ir::mapped(tileRows(b_, done, lanes_, taps_), [&](const Size& tap) {
        return loadScratch(b_, sumAt(vector, tap), lanes_);
      }));
      for (int i = 0; i < lanes_; ++i) storeScratch(b_, square_ + i * lanes_, square[i]);
      withVector(b_, done, taps_, lanes_, [&](const Size& tap, const Size&, const Lanes& lanes) {
        b_.loop(filters, [&](const Size& i) {
          Shape at = unflatten(tap, window_);
          at.insert(at.begin(), {firstFilter + i, 0});
          writeOutput(b_, c_.kernel(), at, lanes, loadScratch(b_, square_ + i * lanes_, lanes_));
        });
      });
    });
  }

  Builder& b_;
  const Contraction c_;
  const Machine& machine_;
  const int lanes_;
  const Shape window_;
  const int64_t taps_;
  const Size channels_;
  const int64_t vectors_;
  const int64_t mostVectors_;  // Of one task.
  const PixelBox box_;
  // Offsets in scratch memory.
  const Size sums_;
  const Size square_;
};

Grid lower(Builder& b, const Site& site, const Schedule& /*schedule*/) { return DepthwiseGradient(b, site).emit(); }

bool matches(const Site& site) {
  if (site.node().op != Op::ConvGradient) return false;
  const Contraction contraction(site);
  return contraction.n() == 1 && site.node().type.shape[1] == 1 && provablyLess(contraction.m(), kMostTaps + 1) &&
         isChannelsLast(contraction, 0, site.machine.isa.lanes);
}

}  // namespace

extern constexpr KernelKind kDepthwiseGradient{matches, lower};

}  // namespace sol::cpu
