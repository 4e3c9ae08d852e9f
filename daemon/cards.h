// Which card a job's trials run on, of those that are like its device.
#pragma once

#include "daemon/kernels.h"

namespace sol::daemon {

class Cards {
 public:
  explicit Cards(KernelForge& forge) : forge_(forge), index_(forge.device().index) {}
  Cards(const Cards&) = delete;
  Cards& operator=(const Cards&) = delete;
  ~Cards() { leave(); }

  // Takes the one with the UUID `preferred` or else another, if that is idle and not excluded. Once it has failed, it
  // goes on failing. A device without a UUID is taken as it is.
  bool secure(const std::string& preferred);
  uint32_t index() const { return index_; }
  // Why it has failed.
  const std::string& obstacle() const { return obstacle_; }
  // Ends the worker that has the card open, which frees its memory there.
  void leave();

 private:
  bool choose(const std::string& preferred, bool patient);

  KernelForge& forge_;
  uint32_t index_;
  std::optional<Clock::time_point> secured_;
  std::string obstacle_;
};

}  // namespace sol::daemon
