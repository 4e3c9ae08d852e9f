#pragma once

#include <uv.h>

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "support/os/descriptor.h"

namespace sol::daemon {

// A libuv event loop that takes closures. It lasts until the process exits.
class EventLoop {
 public:
  using Action = std::function<void()>;

  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  void run() { uv_run(&loop_, UV_RUN_DEFAULT); }

  // Runs `action` on the loop's thread. This alone may be called from other threads.
  void post(Action action);
  // Runs `work`, which must not throw, on the thread pool.
  void offload(Action work);
  void every(uint64_t milliseconds, Action action);
  void onSignal(int signal, Action action);

  // Watches a descriptor, which must stay open for as long as this does.
  class Watch {
   public:
    Watch(EventLoop& loop, int fd, Action ready);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();
    // Any of UV_READABLE, UV_WRITABLE and UV_DISCONNECT, or none.
    void await(int events);

   private:
    struct Handle;
    Handle* handle_;  // Freed only once libuv has closed it.
  };

 private:
  void runPosted();

  uv_loop_t loop_{};
  // An eventfd. With a uv_async_t, a loop that wakes before its sender has finished yields the CPU to a compile.
  Descriptor wake_;
  std::optional<Watch> woken_;
  std::mutex mutex_;
  std::vector<Action> posted_;
};

}  // namespace sol::daemon
