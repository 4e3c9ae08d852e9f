#include "plugins/devices/common/search.h"

#include <algorithm>
#include <bit>

#include "plugins/devices/common/product.h"
#include "sdk/wire.h"

namespace sol::gpu {
namespace {

using Reach = wire::SchedulesRequest::Reach;
using Field = int Schedule::*;

constexpr size_t kLikelyRivals = 6;
constexpr size_t kMostRivals = 96;

class Search {
 public:
  Search(const Kernel& kernel, const Machine& machine, std::vector<int64_t> sizes)
      : kernel_(kernel),
        machine_(machine),
        node_(kernel[ir::loop::anchorOf(kernel).value_or(0)]),
        loops_(loopsFor(kernel)),
        sizes_(std::move(sizes)) {
    if (loops_ == Loops::Product) product_ = productOf(kernel, machine);
  }

  // The most promising come first.
  std::vector<Schedule> near(const Schedule& s) const {
    std::vector<Schedule> found;
    const auto with = [&](Field field, int value) {
      if (value > 0 || field == &Schedule::buffers) found.emplace_back(s).*field = value;
    };
    const auto vary = [&](std::initializer_list<Field> fields) {
      for (const Field field : fields) with(field, s.*field * 2);
      for (const Field field : fields) with(field, s.*field / 2);
    };
    if (loops_ == Loops::Product && machine_.limits.library != 0) found.emplace_back(s).library = 1 - s.library;
    if (s.library != 0) return found;
    if (hasFewRows()) {
      for (const int team : {s.team * 4, s.team / 4, s.team * 2, s.team / 2}) with(&Schedule::team, team);
      if (isLong()) vary({&Schedule::split});
    } else if (loops_ == Loops::Rows) {
      for (const int factor : {4, 2}) {
        found.push_back({.across = std::max(s.across / factor, 1), .team = s.team * factor});
        found.push_back({.across = s.across * factor, .team = std::max(s.team / factor, 1)});
      }
      vary({&Schedule::across});
    } else if (loops_ == Loops::Depthwise) {
      vary({&Schedule::rows});
      if (kernel_.outputs().front().order.back() == 1) vary({&Schedule::width});
    } else if (loops_ == Loops::Attention) {
      vary({&Schedule::rows, &Schedule::vectors, &Schedule::across, &Schedule::down});
    } else {
      if (allowsWinograd(kernel_, machine_) && s.matrix == 0) found.emplace_back(s).winograd = 1 - s.winograd;
      if (product_.fragments) found.push_back(tilesFor(product_, machine_.limits, s.matrix == 0));
      if (s.matrix == 0 && s.winograd == 0) found.emplace_back(s).pack = 1 - s.pack;
      if (isLong()) {
        for (const int split : {s.split / 4, s.split * 4}) with(&Schedule::split, split);
      }
      for (int buffers = 0; buffers <= 2; ++buffers) with(&Schedule::buffers, buffers);
      vary({&Schedule::vectors, &Schedule::rows, &Schedule::down, &Schedule::across});
      if (s.buffers > 0) vary({&Schedule::depth});
      if (s.matrix == 0) vary({&Schedule::unroll, &Schedule::width});
      if (s.matrix == 0) with(&Schedule::rows, s.rows * 3 / 4);
    }
    return found;
  }

  // Lowering it is the one way to know all that it needs.
  bool fits(const Schedule& schedule) const {
    try {
      lowerKernel(kernel_, machine_, toText(schedule));
      return true;
    } catch (const Error& error) {
      if (error.status() != SOL_INVALID) throw;
      return false;
    }
  }

  void describe(wire::Schedules::Builder out) const {
    std::string traits = fmt::format(" {}", nameOf(node_.type.dtype));
    if (loops_ == Loops::Depthwise)
      traits += fmt::format(" depthwise along {}", kernel_.outputs().front().order.back());
    if (loops_ == Loops::Rows) traits += RowLayout(kernel_, node_).liesAlong ? " along" : " across";
    if (loops_ == Loops::Product) {
      for (const Product::Side* side : {&product_.rows, &product_.columns})
        traits += side->liesAlongDepth ? " along" : " across";
      traits += fmt::format("{}{}{}", product_.fragments ? fmt::format(" in {}", nameOf(*product_.fragments)) : "",
                            allowsWinograd(kernel_, machine_) ? " transformable" : "", hasFewRows() ? " few" : "");
    }
    if (std::ranges::any_of(kernel_.inputs(), &ir::Port::image)) traits += " from an image";
    if (kernel_.outputs().front().image > 0) traits += " to an image";

    std::string problem(infoOf(node_.op).name);
    out.setFamily(fmt::format("{} of rank {}{}", problem, node_.type.rank(), traits));
    std::vector<int64_t> extents;
    const Shape& first = kernel_[node_.operands[0]].type.shape;
    const Shape& second = loops_ == Loops::Rows ? node_.type.shape : kernel_[node_.operands[1]].type.shape;
    for (const Shape* shape : {&first, &second, &node_.attributes}) {
      const auto start = std::ssize(extents);
      // Variable sizes count by their next power of two.
      for (const Size& size : *shape)
        extents.push_back(size.isConstant() ? size.constant()
                                            : static_cast<int64_t>(std::bit_ceil<uint64_t>(value(size))));
      problem += fmt::format(" [{}]", fmt::join(extents.begin() + start, extents.end(), ","));
    }
    out.setProblem(problem + traits);
    fillList(out.initExtents(extents.size()), extents);
    const Size each = loops_ == Loops::Product     ? product_.depth()
                      : loops_ == Loops::Attention ? second.end()[-2] * 2
                      : loops_ == Loops::Depthwise ? product(std::span(second).subspan(1))
                                                   : 4;
    out.setCost(static_cast<double>(value(product(loops_ == Loops::Rows ? first : node_.type.shape))) *
                static_cast<double>(value(each)));
  }

 private:
  int64_t value(const Size& size) const { return size.evaluate(sizes_); }

  bool isLong() const { return loops_ == Loops::Product && value(product_.depth()) >= 2 * kLeastSteps; }

  // Whether these sizes take the way that has teams and no tiles.
  bool hasFewRows() const {
    if (loops_ == Loops::Attention) return value(node_.type.shape.end()[-2]) < kFewRows;
    return loops_ == Loops::Product && !product_.writesImage &&
           value(min(product_.rows.extent, product_.columns.extent)) < kFewRows;
  }

  const Kernel& kernel_;
  const Machine& machine_;
  const Node& node_;
  Loops loops_;
  std::vector<int64_t> sizes_;
  Product product_{};
};

}  // namespace

void writeSearchSpace(wire::Schedules::Builder out, const Kernel& kernel, const Machine& machine,
                      wire::SchedulesRequest::Reader request) {
  const Loops loops = loopsFor(kernel);
  if (loops < Loops::Rows) return;
  const Search search(kernel, machine, vectorOf<int64_t>(request.getSizes()));
  search.describe(out);

  const Schedule usual = heuristic(kernel, machine);
  const bool moves = request.getAround().size() > 0 && request.getReach() != Reach::ALL;
  std::vector<Schedule> waiting = search.near(moves ? parseSchedule(viewOf(request.getAround()), loops) : usual);
  std::set<Schedule> seen{usual};
  std::vector<std::string> rivals;
  const size_t most = request.getReach() == Reach::LIKELY ? kLikelyRivals : kMostRivals;
  for (size_t i = 0; i < waiting.size() && rivals.size() < most; ++i) {
    const Schedule each = waiting[i];
    if (!seen.insert(each).second || !search.fits(each)) continue;
    rivals.push_back(toText(each));
    if (request.getReach() == Reach::ALL) std::ranges::copy(search.near(each), std::back_inserter(waiting));
  }
  fillList(out.initCandidates(rivals.size()), rivals);
}

}  // namespace sol::gpu
