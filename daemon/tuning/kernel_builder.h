#pragma once

#include <set>

#include "daemon/pool/plugins.h"
#include "daemon/tuning/build_services.h"
#include "sdk/wire.h"

namespace sol::daemon {

struct BuiltKernel {
  std::string symbol;  // Also its id in the store.
  std::string code;
  bool compiledHere;  // By this job, now or earlier, rather than found in the store or shared from another job.
  std::string schedule;
};

// One job's access to a device plugin, with each kernel going through the store.
class KernelBuilder {
 public:
  // `client` reaches the request's own client, if the device is remote.
  KernelBuilder(BuildServices& services, const RequestContext& context, Device device, cache::Target target,
                Listener client)
      : services_(services),
        context_(context),
        device_(std::move(device)),
        target_(std::move(target)),
        client_(std::move(client)) {}

  cache::Key keyOf(std::string_view graph, const std::string& schedule) const;
  // Compiles a kernel, or finds it in the store. An empty schedule is the heuristic one. Thread-safe.
  BuiltKernel build(std::string_view graph, const std::string& schedule);
  // Falls back to the heuristic schedule. A recorded schedule may come from another kernel or an import, and not fit.
  BuiltKernel buildOrHeuristic(std::string_view graph, const std::string& schedule);
  std::string link(const std::vector<BuiltKernel>& kernels) const;

  std::string run(TaskKind kind, std::string_view payload) const;
  // Runs a MEASURE or BENCHMARK_PLANS task: in a worker, or in the client for a remote device.
  Decoded<wire::Measurement> time(TaskKind kind, std::string_view payload) const;
  void writeTarget(wire::Target::Builder out) const;

  BuildServices& services() const { return services_; }
  const RequestContext& context() const { return context_; }
  const Device& device() const { return device_; }
  const cache::Target& target() const { return target_; }

 private:
  BuildServices& services_;
  const RequestContext& context_;
  const Device device_;
  cache::Target target_;
  const Listener client_;
  std::mutex mutex_;
  std::set<std::string> compiled_;
};

// A kernel of a lowered network, in a form that threads may share.
struct KernelJob {
  std::string graph;
  std::vector<int64_t> sizes;
  unsigned launches;
  std::string operators;
  std::string output;
  std::string ends;  // Why its fusion group ends.
  bool prepacks;
  std::string trial;  // A MeasureRequest with only its operands.
  std::string schedule;
};

}  // namespace sol::daemon
