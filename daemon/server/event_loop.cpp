#include "daemon/server/event_loop.h"

#include <sys/eventfd.h>

#include <utility>

#include "sdk/error.h"

namespace sol::daemon {
namespace {

// A libuv handle or request together with its callback.
template <class Native>
struct Bound {
  Native native{};
  EventLoop::Action action;

  explicit Bound(EventLoop::Action action) : action(std::move(action)) { native.data = this; }
  static Bound& of(Native* native) { return *static_cast<Bound*>(native->data); }
};

void check(int result) {
  if (result < 0) fail(SOL_UNAVAILABLE, "the event loop failed: {}", uv_strerror(result));
}

}  // namespace

EventLoop::EventLoop() : wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_) failSystem("cannot make the event loop");
  check(uv_loop_init(&loop_));
  woken_.emplace(*this, wake_.get(), [this] { runPosted(); }).await(UV_READABLE);
}

void EventLoop::post(Action action) {
  std::unique_lock lock(mutex_);
  posted_.push_back(std::move(action));
  lock.unlock();
  eventfd_write(wake_.get(), 1);
}

void EventLoop::runPosted() {
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  std::unique_lock lock(mutex_);
  const std::vector<Action> actions = std::exchange(posted_, {});
  lock.unlock();
  for (const Action& action : actions) action();
}

void EventLoop::offload(Action work) {
  using Work = Bound<uv_work_t>;
  uv_queue_work(
      &loop_, &(new Work(std::move(work)))->native, [](uv_work_t* native) { Work::of(native).action(); },
      [](uv_work_t* native, int) { delete &Work::of(native); });
}

void EventLoop::every(uint64_t milliseconds, Action action) {
  using Timer = Bound<uv_timer_t>;
  uv_timer_t* timer = &(new Timer(std::move(action)))->native;
  check(uv_timer_init(&loop_, timer));
  check(uv_timer_start(timer, [](uv_timer_t* native) { Timer::of(native).action(); }, milliseconds, milliseconds));
}

void EventLoop::onSignal(int signal, Action action) {
  using Signal = Bound<uv_signal_t>;
  uv_signal_t* handle = &(new Signal(std::move(action)))->native;
  check(uv_signal_init(&loop_, handle));
  check(uv_signal_start(handle, [](uv_signal_t* native, int) { Signal::of(native).action(); }, signal));
}

struct EventLoop::Watch::Handle final : Bound<uv_poll_t> {
  using Bound::Bound;
};

EventLoop::Watch::Watch(EventLoop& loop, int fd, Action ready) : handle_(new Handle(std::move(ready))) {
  check(uv_poll_init(&loop.loop_, &handle_->native, fd));
}

EventLoop::Watch::~Watch() {
  uv_close(reinterpret_cast<uv_handle_t*>(&handle_->native),
           [](uv_handle_t* native) { delete static_cast<Handle*>(native->data); });
}

void EventLoop::Watch::await(int events) {
  uv_poll_start(&handle_->native, events, [](uv_poll_t* native, int, int) { Handle::of(native).action(); });
}

}  // namespace sol::daemon
