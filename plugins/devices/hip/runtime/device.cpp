#include <utility>

#include "plugins/devices/hip/runtime/blas.h"
#include "sdk/quantity.h"

namespace sol::hip {
namespace {

struct Card {
  const Api& api;
  int index;
};

// Makes it the thread's device for a while, whichever the framework has there.
class Current {
 public:
  explicit Current(const Card& card) : card_(card), before_(card.index) {
    card.api.ignore(card.api.hipGetDevice(&before_));
    if (before_ != card.index) card.api.ignore(card.api.hipSetDevice(card.index));
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    if (before_ != card_.index) card_.api.ignore(card_.api.hipSetDevice(before_));
  }

 private:
  const Card& card_;
  int before_;
};

struct Pipeline : gpu::Pipeline {
  Pipeline(const Card& card, const gpu::ProgramCode& program)
      : card(card), image(program.code), threads(program.needs.threads) {
    const Api& api = card.api;
    const Current current(card);
    api.check(api.hipModuleLoadData(&module, image.data()), "load a kernel");
    const hipError_t status = api.hipModuleGetFunction(&function, module, "run");
    if (status != hipSuccess) api.ignore(api.hipModuleUnload(module));
    api.check(status, "load a kernel");
  }
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  // A stream may still be running it.
  ~Pipeline() override {
    const Current current(card);
    card.api.ignore(card.api.hipDeviceSynchronize());
    card.api.ignore(card.api.hipModuleUnload(module));
  }

  const Card& card;
  std::string image;  // The module may go on pointing into it.
  unsigned threads;
  hipModule_t module = nullptr;
  hipFunction_t function = nullptr;
};

class Stream : public gpu::Stream {
 public:
  explicit Stream(const Card& card) : card_(card), api_(card.api) {
    const Current current(card_);
    api_.check(api_.hipStreamCreateWithFlags(&own_, hipStreamNonBlocking), "open a stream");
    stream_ = own_;
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override {
    const Current current(card_);
    blas_.reset();
    api_.ignore(api_.hipStreamDestroy(own_));
  }

  void upload(void* device, const void* host, size_t bytes) override {
    const Current current(card_);
    api_.check(api_.hipMemcpyWithStream(device, host, bytes, hipMemcpyHostToDevice, stream_), "copy to the device");
  }

  void download(void* host, const void* device, size_t bytes) override {
    const Current current(card_);
    api_.check(api_.hipMemcpyWithStream(host, device, bytes, hipMemcpyDeviceToHost, stream_), "copy from the device");
  }

  // The parameters go as one block, which is the way that every release documents.
  void dispatch(const std::shared_ptr<gpu::Pipeline>& program, std::span<void* const> buffers,
                std::span<const uint32_t> numbers) override {
    const auto& pipeline = static_cast<const Pipeline&>(*program);
    parameters_.clear();
    for (const auto part : {std::as_bytes(buffers), std::as_bytes(numbers)})
      parameters_.insert(parameters_.end(), part.begin(), part.end());
    size_t bytes = parameters_.size();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    std::array<void*, 5> extra{HIP_LAUNCH_PARAM_BUFFER_POINTER, parameters_.data(), HIP_LAUNCH_PARAM_BUFFER_SIZE,
                               &bytes, HIP_LAUNCH_PARAM_END};
    const auto [width, height] = gpu::gridOf(numbers[0]);
    const Current current(card_);
    api_.check(api_.hipModuleLaunchKernel(pipeline.function, width, height, 1, pipeline.threads, 1, 1, 0, stream_,
                                          nullptr, extra.data()),
               "run a kernel");
  }

  bool multiply(const gpu::Multiplication& product) override {
    const Current current(card_);
    if (!std::exchange(soughtBlas_, true)) blas_ = Blas::open();
    return blas_ && blas_->multiply(product, stream_);
  }

  void follow(void* stream) override { stream_ = static_cast<hipStream_t>(stream); }
  void submit() override {}

  void finish() override {
    const Current current(card_);
    api_.check(api_.hipStreamSynchronize(stream_), "run kernels");
  }

 private:
  const Card& card_;
  const Api& api_;
  hipStream_t own_ = nullptr;
  hipStream_t stream_;  // That, or the framework's.
  std::vector<std::byte> parameters_;
  std::unique_ptr<Blas> blas_;
  bool soughtBlas_ = false;
};

class Device : public gpu::Device {
 public:
  Device(const Api& api, int index) : card_{api, index} {}

  std::unique_ptr<gpu::Stream> openStream() override { return std::make_unique<Stream>(card_); }

  void* allocate(size_t bytes) override {
    const Current current(card_);
    void* memory = nullptr;
    card_.api.check(card_.api.hipMalloc(&memory, bytes), "allocate " + bytesText(bytes));
    return memory;
  }

  // It waits for the device.
  void release(void* memory) override {
    const Current current(card_);
    card_.api.ignore(card_.api.hipFree(memory));
  }

  std::shared_ptr<gpu::Pipeline> build(const gpu::ProgramCode& program) override {
    return std::make_shared<Pipeline>(card_, program);
  }

 private:
  Card card_;
};

}  // namespace

std::unique_ptr<gpu::Device> openDevice(const Api& api, int index) { return std::make_unique<Device>(api, index); }

}  // namespace sol::hip
