#pragma once

#include "daemon/compile/compile_services.h"
#include "daemon/compile/stored_plans.h"
#include "daemon/tuning/tuner.h"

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
    std::string untuned;  // Why no GPU was available for trials.
    double seconds = 0;
  };

  // `recipe` is a Recipe message. Fails if its device or thread count is invalid. `client` is as for a KernelBuilder.
  PlanMaker(CompileServices& services, const Plugins& plugins, const RequestContext& context, std::string hash,
            std::string_view recipe, Listener client);

  cache::Key key() const;
  Sharing& sharing() { return sharing_; }

  // From Effort::Deep on, whole plans are benchmarked against each other once their kernels are tuned. This fills in
  // `details.parts`. With `details.replaces`, the plan replaces the stored one for all of its owners.
  Made make(std::string_view network, const TuningBudget& budget, cache::Details details, const Listener& listener);

 private:
  struct Draft;

  Draft lower(std::string_view network, bool otherLayouts) const;
  void build(Draft& draft, const Progress& progress);
  std::string benchmarkPlans(std::string_view network, const TuningBudget& budget, const Draft& tuned, Tuning& tuning);
  cache::Key benchmarkKey() const;

  CompileServices& services_;
  const Plugins& plugins_;
  const RequestContext& context_;
  const std::string hash_;
  const Decoded<wire::Recipe> recipe_;
  KernelBuilder builder_;
  GpuSelection gpus_{builder_};
  Sharing sharing_;
  const FetchRecords fetchRecords_ = [this](const std::vector<cache::Key>& keys) { sharing_.fetchRecords(keys); };
};

// The key of a network's plan. Fails for the same options as PlanMaker's constructor.
cache::Key planKeyOf(const Plugins& plugins, cache::User user, const std::string& hash,
                     wire::CompileOptions::Reader options);

std::string progressMessage(const char* stage, size_t done, size_t total);

}  // namespace sol::daemon
