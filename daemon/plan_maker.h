#pragma once

#include "daemon/tuner.h"

namespace sol::daemon {

// Makes one network's plan for one set of options: lowers it, tunes and builds its kernels, links them, and stores and
// shares that.
class PlanMaker {
 public:
  struct Made {
    std::string executable;
    bool kept = false;
    unsigned kernelsCompiled = 0;
    unsigned kernelHits = 0;
    Tuning tuning;
    std::string untuned;  // Why no card could be had for trials.
    double seconds = 0;
  };

  // `recipe` is a Recipe message. Fails if its device or its threads cannot be had. `client` is as for a KernelForge.
  PlanMaker(Services& services, const Plugins& plugins, const Ticket& ticket, std::string hash, std::string_view recipe,
            Listener client);

  cache::Key key() const;
  Sharing& sharing() { return sharing_; }

  // From Effort::Deep on, whole plans are timed against each other once their kernels are tuned. `details` lacks the
  // parts, and with `replaces` the plan takes the place of the stored one for all who hold that.
  Made make(std::string_view network, const Ambition& ambition, cache::Details details, const Listener& listener);

 private:
  struct Draft;

  Draft lower(std::string_view network, bool otherLayouts) const;
  void build(Draft& draft, const Progress& progress);
  std::string contest(std::string_view network, const Ambition& ambition, const Draft& tuned, Tuning& tuning);
  cache::Key contestKey() const;

  Services& services_;
  const Plugins& plugins_;
  const Ticket& ticket_;
  const std::string hash_;
  const Decoded<wire::Recipe> recipe_;
  KernelForge forge_;
  Cards cards_{forge_};
  Sharing sharing_;
};

// Of a network's plan. Fails as PlanMaker does.
cache::Key planKeyOf(const Plugins& plugins, cache::User user, const std::string& hash,
                     wire::CompileOptions::Reader options);

std::string progressMessage(const char* stage, size_t done, size_t total);

// Whether a stored plan's recipe says that tuning has more to do for it.
bool isUnfinished(std::string_view recipe);

}  // namespace sol::daemon
