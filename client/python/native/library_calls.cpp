#include "client/python/native/library_calls.h"

#include <unistd.h>

#include <bit>
#include <mutex>
#include <numeric>
#include <utility>

namespace sol::python {
namespace {

namespace nb = nanobind;

const pid_t kFirstProcess = getpid();

// Reads a step's sizes from the front.
struct Numbers {
  std::span<const int64_t> take(int64_t count) { return std::exchange(rest, rest.subspan(count)).first(count); }
  int64_t next() { return take(1).front(); }

  std::span<const int64_t> rest;
};

// Without dropout, a gradient ignores the generator's state, but wants tensors of the right kind. It gets those of the
// first call of its kernel on that device, since its own forward call may have been replayed from a graph.
class IdleStates {
 public:
  static IdleStates& get() {
    static auto* const states = new IdleStates;  // Never destroyed, because PyTorch's allocator may be by then.
    return *states;
  }

  using Key = std::tuple<TorchDevice, int32_t, int64_t>;
  void add(const Key& key, AttentionState state) {
    const std::scoped_lock lock(mutex_);
    states_.try_emplace(key, std::move(state));
  }
  const AttentionState* find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = states_.find(key);
    return found == states_.end() ? nullptr : &found->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, AttentionState> states_;
};

// Whether the two put each element at the same offset. Dimensions of size 1 do not count.
bool liesAs(const SolView& tensor, const Layout& layout) {
  const auto proper = [](const int64_t* shape, const int64_t* strides, size_t rank) {
    std::vector<std::pair<int64_t, int64_t>> found;
    for (size_t i = 0; i < rank; ++i) {
      if (shape[i] != 1) found.emplace_back(shape[i], strides[i]);
    }
    return found;
  };
  return tensor.dtype == static_cast<int32_t>(layout.dtype) && std::bit_cast<uintptr_t>(tensor.data) % 16 == 0 &&
         proper(tensor.shape, tensor.strides, tensor.rank) ==
             proper(layout.shape.data(), layout.strides.data(), layout.shape.size());
}

// Without gaps, and with its dimensions in the order of these strides.
Layout denseLike(DType dtype, const std::vector<int64_t>& shape, std::span<const int64_t> strides) {
  std::vector<size_t> axes(shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {}, [&](size_t axis) { return strides[axis] == 0 ? INT64_MAX : strides[axis]; });
  Layout layout{dtype, shape, shape};
  for (int64_t stride = 1; const size_t axis : axes) layout.strides[axis] = std::exchange(stride, stride * shape[axis]);
  return layout;
}

TorchDevice torchDeviceOf(DlpackDevice device) {
  const auto& known = Libtorch::get().dlpackDevices;
  return static_cast<TorchDevice>(
      std::ranges::find(known, device.first, [](const auto& entry) { return entry.second; })->first);
}

}  // namespace

StageCalls::StageCalls(const FlatPlan& plan, const SolStage& stage) {
  for (const SolStep& step : plan.items<SolStep>(stage.steps)) {
    if (step.kind != SOL_STEP_CALL) continue;
    ++count;
    const auto constantAt = [&](size_t i) { return plan.size(plan.items(step.sizes)[i]).a; };
    if (constantAt(0) >= SOL_FUNCTION_ATTENTION && constantAt(2 + SOL_ATTENTION_DRAW) != 0) draws = true;
    if (constantAt(0) == SOL_FUNCTION_MATMUL) continue;
    for (const int32_t buffer : plan.items(step.buffers).last(step.outputs)) allocated.insert(buffer);
  }
}

CallSettings::CallSettings(bool onHost) {
  static const nb::handle guard =
      nb::object(nb::module_::import_("torch").attr("_C").attr("_DisableAutocast")).release();
  withoutAutocast_ = guard();
  withoutAutocast_.attr("__enter__")();
  if (!onHost || getpid() == kFirstProcess) return;
  const nb::module_ torch = nb::module_::import_("torch");
  oneThread_ = nb::set();
  nb::module_::import_("weakref").attr("finalize")(oneThread_, torch.attr("set_num_threads"),
                                                   torch.attr("get_num_threads")());
  torch.attr("set_num_threads")(1);
}

LibraryCalls::LibraryCalls(const FlatPlan& plan, const PlanSizes& sizes, DlpackDevice device, std::set<int32_t> given,
                           Draws& draws)
    : plan_(plan),
      sizes_(sizes),
      device_(torchDeviceOf(device)),
      index_(device == kHost ? -1 : device.second),
      kernels_(TorchKernels::of(device_)),
      given_(std::move(given)),
      draws_(draws) {}

OwnedTensor LibraryCalls::viewAt(void* address, DType dtype, std::span<const int64_t> shape,
                                 std::span<const int64_t> strides) const {
  TensorHandle made = nullptr;
  torch_.fromBlob.require(address, std::ssize(shape), shape.data(), strides.data(), 0, torch_.dtypeCodes.at(dtype),
                          static_cast<int32_t>(device_), index_, &made);
  return torch_.own(made);
}

OwnedTensor LibraryCalls::allocate(const Layout& layout) const {
  TensorHandle made = nullptr;
  torch_.empty.require(std::ssize(layout.shape), layout.shape.data(), layout.strides.data(),
                       torch_.dtypeCodes.at(layout.dtype), static_cast<int32_t>(device_), index_, &made);
  return torch_.own(made);
}

OwnedTensor LibraryCalls::laidOut(OwnedTensor tensor, const Layout& layout) const {
  if (const std::optional<PlacedTensor> given = torch_.read(tensor.get()); given && liesAs(given->view, layout))
    return tensor;
  OwnedTensor copy = allocate(layout);
  torch_.copy.require(copy.get(), tensor.get(), 1);
  return copy;
}

void LibraryCalls::matmul(const Tensors& operands, bool widens, DType dtype, int32_t buffer, void* address) const {
  Layout layout = plan_.layoutOf(buffer, sizes_);
  const OwnedTensor result = viewAt(address, layout.dtype, layout.shape, layout.strides);
  if (kernels_.matmul(result.get(), operands, std::ssize(layout.shape), widens)) return;
  layout.dtype = dtype;
  const OwnedTensor narrow = allocate(layout);
  kernels_.matmul(narrow.get(), operands, std::ssize(layout.shape), false);
  torch_.copy.require(result.get(), narrow.get(), 1);
}

void LibraryCalls::keepState(std::span<const int64_t> attributes, Tensors& results) {
  AttentionState state{std::move(results[2]), std::move(results[3])};
  torch_.rank.require(results[1].get(), &state.statisticsRank);
  if (const int64_t draw = attributes[SOL_ATTENTION_DRAW]; draw != 0) {
    draws_[draw] = std::make_shared<const AttentionState>(std::move(state));
  } else {
    IdleStates::get().add({device_, index_, attributes[SOL_ATTENTION_KERNEL]}, std::move(state));
  }
}

const AttentionState& LibraryCalls::stateFor(std::span<const int64_t> attributes) const {
  const int64_t draw = attributes[SOL_ATTENTION_DRAW];
  if (draws_.contains(draw)) return *draws_.at(draw);
  const AttentionState* idle =
      draw == 0 ? IdleStates::get().find({device_, index_, attributes[SOL_ATTENTION_KERNEL]}) : nullptr;
  if (idle == nullptr) fail(SOL_INVALID, "attention's gradient is asked for before its forward pass has run");
  return *idle;
}

void* LibraryCalls::place(OwnedTensor result, int32_t buffer, void* address) {
  const Layout layout = plan_.layoutOf(buffer, sizes_);
  const std::optional<PlacedTensor> made = torch_.read(result.get());
  const auto rank = std::ssize(layout.shape);
  const bool fits =
      made && made->view.rank >= rank && std::ranges::equal(layout.shape, std::span(made->view.shape, rank));
  if (!fits)
    fail(SOL_UNSUPPORTED, "one of PyTorch's kernels has given a result of another shape than the plan expects");
  const bool isAdopted = !given_.contains(buffer) && liesAs(made->view, layout);
  // A tensor of its own, because the result may be a view, or have a last dimension of 1 more.
  TensorHandle shaped = nullptr;
  torch_.reinterpret.require(result.get(), rank, layout.shape.data(),
                             isAdopted ? layout.strides.data() : made->view.strides, 0, &shaped);
  OwnedTensor kept = torch_.own(shaped);
  if (!isAdopted) {
    OwnedTensor target =
        given_.contains(buffer) ? viewAt(address, layout.dtype, layout.shape, layout.strides) : allocate(layout);
    torch_.copy.require(target.get(), kept.get(), 1);
    kept = std::move(target);
  }
  torch_.data.require(kept.get(), &address);
  held_.insert_or_assign(buffer, std::move(kept));
  return address;
}

void LibraryCalls::call(const SolStep& step, std::span<void*> addresses, std::span<const int64_t> sizes) {
  const std::span buffers = plan_.items(step.buffers);
  const auto dtypeOf = [&](size_t i) { return static_cast<DType>(plan_.buffers()[buffers[i]].dtype); };
  Numbers numbers{sizes};
  const int64_t function = numbers.next();
  const std::span attributes = numbers.take(numbers.next());
  const size_t count = buffers.size() - step.outputs;
  Tensors operands;
  std::vector<int64_t> ofQuery;
  for (size_t i = 0; i < count; ++i) {
    char* const start = static_cast<char*>(addresses[i]) + numbers.next() * bytesOf(dtypeOf(i));
    const int64_t rank = numbers.next();
    std::vector<int64_t> shape(rank);
    std::vector<int64_t> strides(rank);
    for (std::vector<int64_t>* part : {&shape, &strides}) std::ranges::copy(numbers.take(rank), part->begin());
    if (function == SOL_FUNCTION_ATTENTION_GRADIENT && i == count - 2) {
      for (std::vector<int64_t>* part : {&shape, &strides}) part->resize(stateFor(attributes).statisticsRank, 1);
    }
    operands.push_back(viewAt(start, dtypeOf(i), shape, strides));
    if (i == 0) ofQuery = strides;
    // PyTorch keeps cuDNN's plans by the strides of the first operands alone, and assumes that the rest follow.
    const bool isOutputOrGradient = function == SOL_FUNCTION_ATTENTION_GRADIENT && (i == count - 3 || i == count - 1);
    if (isOutputOrGradient && attributes[SOL_ATTENTION_KERNEL] == kCudnn)
      operands.back() = laidOut(std::move(operands.back()), denseLike(dtypeOf(i), shape, ofQuery));
  }
  const std::span needed = numbers.take(step.outputs);
  std::array<int32_t, 4> wanted{};
  for (const int64_t number : needed) wanted.at(number) = 1;
  for (const int64_t dead : numbers.rest) held_.erase(static_cast<int32_t>(dead));

  Tensors results;
  switch (function) {
    case SOL_FUNCTION_MATMUL: return matmul(operands, attributes[0] != 0, dtypeOf(0), buffers.back(), addresses.back());
    case SOL_FUNCTION_CONVOLUTION: results = kernels_.convolution(operands, attributes); break;
    case SOL_FUNCTION_CONVOLUTION_GRADIENT: results = kernels_.convolutionGradient(operands, attributes, wanted); break;
    case SOL_FUNCTION_ATTENTION:
      results = kernels_.attention(operands, attributes, wanted[1] != 0);
      if (wanted[1] != 0) keepState(attributes, results);
      break;
    case SOL_FUNCTION_ATTENTION_GRADIENT:
      results = kernels_.attentionGradient(operands, attributes, wanted, stateFor(attributes));
      break;
    default: fail(SOL_UNSUPPORTED, "the plan calls a function that this client is too old for");
  }
  for (size_t i = 0; i < needed.size(); ++i)
    addresses[count + i] = place(std::move(results.at(needed[i])), buffers[count + i], addresses[count + i]);
}

nb::object LibraryCalls::take(int32_t buffer) {
  // It frees the handles, which its namesake for a single tensor does not.
  static const nb::handle steal = nb::object(nb::module_::import_("torch").attr("_C").attr("_aoti").attr(
                                                 "alloc_tensors_by_stealing_from_void_ptrs"))
                                      .release();
  void* const handle = static_cast<void*>(const_cast<void**>(held_.at(buffer).release()));
  return steal(nb::make_tuple(nb::steal(PyCapsule_New(handle, nullptr, nullptr))))[0];
}

}  // namespace sol::python
