#include <fmt/format.h>

#include <array>

#include "client/solctl/commands.h"

namespace sol::solctl {
namespace {

// One whose name ends in _total is a counter.
struct Metric {
  const char* key;
  std::string_view name;
  std::string_view help;
};

constexpr auto kMetrics = std::to_array<Metric>({
    {"uptime_seconds", "sol_uptime_seconds", "Time since the daemon started."},
    {"connections", "sol_connections", "Clients that are connected."},
    {"jobs", "sol_jobs", "Requests that wait for a compile."},
    {"confined", "sol_workers_confined", "Whether the kernel enforces all of the workers' confinement."},
    {"hits", "sol_hits_total", "Requests that the cache or another's compile answered."},
    {"compiles", "sol_compiles_total", "Networks compiled."},
    {"failures", "sol_failures_total", "Requests that ended in an error."},
    {"cancelled", "sol_cancelled_total", "Requests whose client left."},
    {"refused", "sol_refused_total", "Connections and requests past a user's limits."},
    {"kernels_compiled", "sol_kernels_compiled_total", "Kernels compiled."},
    {"tuning_trials", "sol_tuning_trials_total", "Schedules timed."},
    {"compile_seconds", "sol_compile_seconds_total", "Time spent on compiling and tuning."},
    {"saved_seconds", "sol_saved_seconds_total", "Time that the hits' plans once took to make."},
    {"store_entries", "sol_store_entries", "Entries in the store."},
    {"store_bytes", "sol_store_bytes", "Size of the store's entries."},
    {"store_limit_bytes", "sol_store_limit_bytes", "The size past which entries are evicted."},
    {"store_on_disk", "sol_store_on_disk", "Whether new entries reach the disk."},
    {"remote_hits", "sol_remote_hits_total", "Entries that the remote tier had."},
    {"remote_misses", "sol_remote_misses_total", "Entries that the remote tier lacked."},
    {"remote_errors", "sol_remote_errors_total", "Round trips to the remote tier that failed, and entries refused."},
    {"remote_refused", "sol_remote_refused_total", "Entries that were altered, misfiled or of no trusted key."},
    {"remote_published", "sol_remote_published_total", "Entries written to the remote tier."},
    {"remote_read_bytes", "sol_remote_read_bytes_total", "Size of the entries read from the remote tier."},
    {"remote_written_bytes", "sol_remote_written_bytes_total", "Size of the entries written to the remote tier."},
});

}  // namespace

std::string metricsOf(std::string_view status) {
  const Json values = Json::parse(status);
  std::string text;
  for (const auto& [key, name, help] : kMetrics) {
    if (!values.contains(key)) continue;
    const Json& value = values.at(key);
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n{0} {3}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge",
                        value.is_boolean() ? (value.get<bool>() ? 1.0 : 0.0) : value.get<double>());
  }
  return text;
}

}  // namespace sol::solctl
