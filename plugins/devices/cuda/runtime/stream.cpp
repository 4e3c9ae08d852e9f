// Launches wait here until something else follows them, so that they can go to the driver as one graph.
#include <bit>
#include <utility>

#include "plugins/devices/cuda/runtime/graphs.h"

namespace sol::cuda {
namespace {

// So that the device need not wait for the end of a long plan.
constexpr size_t kMostWaiting = 256;

class Stream : public gpu::Stream {
 public:
  explicit Stream(const Context& context)
      : context_(context), api_(context.api), graphs_(std::make_unique<Graphs>(api_)) {
    const Current current(context_);
    api_.check(api_.cuStreamCreate(&own_, CU_STREAM_NON_BLOCKING), "open a stream");
    stream_ = own_;
  }
  ~Stream() override {
    const Current current(context_);
    graphs_.reset();
    blas_.reset();
    for (CUevent event : events_) {
      if (event != nullptr) api_.cuEventDestroy(event);
    }
    api_.cuStreamDestroy(own_);
  }

  // It waits, because a copy from pinned memory is asynchronous and would still be reading the host's bytes.
  void upload(void* device, const void* host, size_t bytes) override {
    submit();
    const Current current(context_);
    api_.check(api_.cuMemcpyHtoDAsync(std::bit_cast<CUdeviceptr>(device), host, bytes, stream_), "copy to the device");
    finish();
  }

  void download(void* host, const void* device, size_t bytes) override {
    submit();
    const Current current(context_);
    api_.check(api_.cuMemcpyDtoHAsync(host, std::bit_cast<CUdeviceptr>(device), bytes, stream_),
               "copy from the device");
    finish();
  }

  void dispatch(const std::shared_ptr<gpu::Pipeline>& pipeline, std::span<void* const> buffers,
                std::span<const uint32_t> numbers) override {
    waiting_.push_back({std::static_pointer_cast<Pipeline>(pipeline),
                        {buffers.begin(), buffers.end()},
                        {numbers.begin(), numbers.end()}});
    if (waiting_.size() == kMostWaiting) submit();
  }

  bool multiply(const gpu::GemmCall& gemm) override {
    const Current current(context_);
    if (!std::exchange(soughtBlas_, true)) blas_ = openBlas();
    if (!blas_) return false;
    submit();
    return blas_->multiply(gemm, stream_);
  }

  // What is still waiting is of a call that has failed, whose memory the framework has taken back.
  void follow(void* stream) override {
    waiting_.clear();
    stream_ = static_cast<CUstream>(stream);
  }

  void submit() override {
    if (waiting_.empty()) return;
    const Current current(context_);
    graphs_->run(std::exchange(waiting_, {}), stream_);
  }

  void finish() override {
    submit();
    const Current current(context_);
    api_.check(api_.cuStreamSynchronize(stream_), "run kernels");
  }

  void startClock() override { record(events_[0]); }

  double stopClock() override {
    record(events_[1]);
    finish();
    const Current current(context_);
    float milliseconds = 0;
    api_.check(api_.elapsedTime(&milliseconds, events_[0], events_[1]), "time kernels");
    return milliseconds / 1e3;
  }

 private:
  void record(CUevent& event) {
    submit();
    const Current current(context_);
    if (event == nullptr) api_.check(api_.cuEventCreate(&event, CU_EVENT_DEFAULT), "time kernels");
    api_.check(api_.cuEventRecord(event, stream_), "time kernels");
  }

  const Context& context_;
  const Api& api_;
  CUstream own_ = nullptr;
  CUstream stream_;  // `own_`, or the framework's.
  std::vector<Launch> waiting_;
  std::array<CUevent, 2> events_{};
  std::unique_ptr<Graphs> graphs_;
  std::unique_ptr<gpu::Blas> blas_;
  bool soughtBlas_ = false;
};

}  // namespace

std::unique_ptr<gpu::Stream> openStream(const Context& context) { return std::make_unique<Stream>(context); }

}  // namespace sol::cuda
