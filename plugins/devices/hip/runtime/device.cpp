#include <utility>

#include "plugins/devices/hip/runtime/api.h"
#include "support/text/quantity.h"

namespace sol::hip {
namespace {

struct Adapter {
  const Api& api;
  int index;
};

// Makes the device current on this thread for a scope, and then restores the framework's.
class Current {
 public:
  explicit Current(const Adapter& adapter) : adapter_(adapter), before_(adapter.index) {
    adapter.api.ignore(adapter.api.hipGetDevice(&before_));
    if (before_ != adapter.index) adapter.api.ignore(adapter.api.hipSetDevice(adapter.index));
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    if (before_ != adapter_.index) adapter_.api.ignore(adapter_.api.hipSetDevice(before_));
  }

 private:
  const Adapter& adapter_;
  int before_;
};

struct Pipeline : gpu::Pipeline {
  Pipeline(const Adapter& adapter, const gpu::ProgramCode& program)
      : adapter(adapter), binary(program.code), threads(program.needs.threads) {
    const Api& api = adapter.api;
    const Current current(adapter);
    api.check(api.hipModuleLoadData(&module, binary.data()), "load a kernel");
    const hipError_t status = api.hipModuleGetFunction(&function, module, "run");
    if (status != hipSuccess) api.ignore(api.hipModuleUnload(module));
    api.check(status, "load a kernel");
  }
  // A stream may still be running it.
  ~Pipeline() override {
    const Current current(adapter);
    adapter.api.ignore(adapter.api.hipDeviceSynchronize());
    adapter.api.ignore(adapter.api.hipModuleUnload(module));
  }

  const Adapter& adapter;
  std::string binary;  // The module may go on pointing into it.
  unsigned threads;
  hipModule_t module = nullptr;
  hipFunction_t function = nullptr;
};

class Stream : public gpu::Stream {
 public:
  explicit Stream(const Adapter& adapter) : adapter_(adapter), api_(adapter.api) {
    const Current current(adapter_);
    api_.check(api_.hipStreamCreateWithFlags(&own_, hipStreamNonBlocking), "open a stream");
    stream_ = own_;
  }
  ~Stream() override {
    const Current current(adapter_);
    blas_.reset();
    api_.ignore(api_.hipStreamDestroy(own_));
  }

  void upload(void* device, const void* host, size_t bytes) override {
    const Current current(adapter_);
    api_.check(api_.hipMemcpyWithStream(device, host, bytes, hipMemcpyHostToDevice, stream_), "copy to the device");
  }

  void download(void* host, const void* device, size_t bytes) override {
    const Current current(adapter_);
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
    const Current current(adapter_);
    api_.check(api_.hipModuleLaunchKernel(pipeline.function, width, height, 1, pipeline.threads, 1, 1, 0, stream_,
                                          nullptr, extra.data()),
               "run a kernel");
  }

  bool multiply(const gpu::GemmCall& gemm) override {
    const Current current(adapter_);
    if (!std::exchange(soughtBlas_, true)) blas_ = openBlas();
    return blas_ && blas_->multiply(gemm, stream_);
  }

  void follow(void* stream) override { stream_ = static_cast<hipStream_t>(stream); }
  void submit() override {}

  void finish() override {
    const Current current(adapter_);
    api_.check(api_.hipStreamSynchronize(stream_), "run kernels");
  }

 private:
  const Adapter& adapter_;
  const Api& api_;
  hipStream_t own_ = nullptr;
  hipStream_t stream_;  // `own_`, or the framework's.
  std::vector<std::byte> parameters_;
  std::unique_ptr<gpu::Blas> blas_;
  bool soughtBlas_ = false;
};

class Device : public gpu::Device {
 public:
  Device(const Api& api, int index) : adapter_{api, index} {}

  std::unique_ptr<gpu::Stream> openStream() override { return std::make_unique<Stream>(adapter_); }

  void* allocate(size_t bytes) override {
    const Current current(adapter_);
    void* memory = nullptr;
    adapter_.api.check(adapter_.api.hipMalloc(&memory, bytes), "allocate " + bytesText(bytes));
    return memory;
  }

  // It waits for the device.
  void release(void* memory) override {
    const Current current(adapter_);
    adapter_.api.ignore(adapter_.api.hipFree(memory));
  }

  std::shared_ptr<gpu::Pipeline> build(const gpu::ProgramCode& program) override {
    return std::make_shared<Pipeline>(adapter_, program);
  }

 private:
  Adapter adapter_;
};

}  // namespace

std::unique_ptr<gpu::Device> openDevice(const Api& api, int index) { return std::make_unique<Device>(api, index); }

}  // namespace sol::hip
