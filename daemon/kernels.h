#pragma once

#include <set>

#include "daemon/services.h"
#include "sdk/wire.h"

namespace sol::daemon {

struct BuiltKernel {
  std::string symbol;  // Also its id in the store.
  std::string code;
  bool compiledHere;  // By this job, now or earlier, rather than found in the store or shared from another job.
  std::string schedule;
};

// One job's access to a device plugin, with each kernel going through the store.
class KernelForge {
 public:
  // `client` reaches the ticket's own client, if the device is remote.
  KernelForge(Services& services, const Ticket& ticket, Device device, cache::Target target, Listener client)
      : services_(services),
        ticket_(ticket),
        device_(std::move(device)),
        target_(std::move(target)),
        client_(std::move(client)) {}

  cache::Key keyOf(std::string_view graph, const std::string& schedule) const;
  // An empty schedule is the heuristic one. Safe on several threads.
  BuiltKernel build(std::string_view graph, const std::string& schedule);
  // For a schedule from a record, which may be another kernel's or an import's, and so not fit.
  BuiltKernel buildOrHeuristic(std::string_view graph, const std::string& schedule);
  std::string link(const std::vector<BuiltKernel>& kernels) const;

  std::string run(TaskKind kind, std::string_view payload) const;
  // A MEASURE or a RACE, wherever the device is.
  Decoded<wire::Measurement> time(TaskKind kind, std::string_view payload) const;
  void writeTarget(wire::Target::Builder out) const;

  Services& services() const { return services_; }
  const Ticket& ticket() const { return ticket_; }
  const Device& device() const { return device_; }
  const cache::Target& target() const { return target_; }

 private:
  Services& services_;
  const Ticket& ticket_;
  const Device device_;
  cache::Target target_;
  const Listener client_;
  std::mutex mutex_;
  std::set<std::string> compiled_;
};

// A kernel of a lowered network, in a form that threads may share.
struct KernelOrder {
  std::string graph;
  std::vector<int64_t> sizes;
  unsigned launches;
  std::string operators;
  std::string output;
  bool prepares;
  std::string trial;  // A MeasureRequest with only its operands.
  std::string schedule;
};

}  // namespace sol::daemon
