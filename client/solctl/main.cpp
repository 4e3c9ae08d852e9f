#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "client/daemon.h"
#include "client/table.h"
#include "sdk/error.h"
#include "sdk/installation.h"

namespace {

namespace client = sol::client;

void addReport(CLI::App& parent, const std::string& name, const std::string& help,
               const std::function<std::string()>& fetch) {
  CLI::App* command = parent.add_subcommand(name, help);
  const CLI::Option* json = command->add_flag("--json")->description("Print JSON");
  command->callback([=] { fmt::print("{}", *json ? fetch() + "\n" : client::renderReport(fetch())); });
}

void addReport(CLI::App& parent, const std::string& name, const std::string& help, client::Topic topic) {
  addReport(parent, name, help, [topic] { return client::report(topic); });
}

void explain(const std::string& hash, bool json, bool withSource) {
  auto plans = nlohmann::ordered_json::parse(client::explain(hash));
  for (auto& plan : plans) {
    auto kernels = plan.value("kernels", nlohmann::ordered_json::array());
    std::string sources;
    for (size_t i = 0; i < kernels.size(); ++i) {
      const std::string symbol = kernels[i]["symbol"];
      const std::string source = withSource ? client::kernelSource(symbol) : "";
      if (withSource) plan["kernels"][i]["source"] = source;
      if (withSource) sources += fmt::format("\n; {}\n{}", symbol, source);
      kernels[i]["symbol"] = symbol.substr(0, 9);
    }
    if (json) continue;
    plan.erase("kernels");
    fmt::print("{}\n{}{}\n", client::renderReport(plan.dump()), client::renderReport(kernels.dump()), sources);
  }
  if (json) fmt::print("{}\n", plans.dump());
}

void addExplain(CLI::App& app) {
  CLI::App* command = app.add_subcommand("explain", "Show a compiled network's kernels, and why it was compiled");
  const CLI::Option* hash = command->add_option("HASH")->description("The start of the network's hash")->required();
  const CLI::Option* json = command->add_flag("--json")->description("Print JSON");
  const CLI::Option* source = command->add_flag("--source")->description("Add the generated code");
  command->callback([=] { explain(hash->as<std::string>(), !json->empty(), !source->empty()); });
}

std::string status() {
  if (auto report = client::status()) return *report;
  sol::fail(SOL_UNAVAILABLE, "no daemon is running at {}", client::socketPath());
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Looks at SOL's daemon and its cache. SOL_SOCKET or SOL_CWD chooses another daemon.", "solctl");
  app.set_version_flag("--version", std::string(sol::version()));
  app.require_subcommand(1);
  addReport(app, "status", "Show the running daemon; fails if there is none", status);
  addReport(app, "plugins", "List the framework and device plugins", client::Topic::Plugins);
  addReport(app, "devices", "List the devices, and why any cannot run", client::Topic::Devices);
  addExplain(app);
  app.add_subcommand("stop", "Stop the daemon, and wait until it has exited")->callback([] {
    fmt::print("{}\n", client::stop() ? "stopped" : "no daemon was running");
  });

  CLI::App& cache = *app.add_subcommand("cache", "Look at the cache, or clear it")->require_subcommand(1);
  addReport(cache, "list", "List the compiled networks", client::Topic::CacheList);
  addReport(cache, "stats", "Count the entries of each kind", client::Topic::CacheStats);
  cache.add_subcommand("clear", "Forget all networks, kernels and tuning records")->callback([] {
    client::clearCache();
    fmt::print("cleared\n");
  });

  try {
    app.parse(argc, argv);
  } catch (const CLI::RequiredError& error) {
    const std::vector<std::string> unknown = app.remaining(true);
    app.exit(unknown.empty() ? CLI::Error(error) : CLI::Error(CLI::ExtrasError(unknown)));
    return 2;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return 0;
} catch (...) {
  std::fprintf(stderr, "solctl: %s\n", sol::currentError().what());
  return 1;
}
