#include <fmt/format.h>

#include "client/reports/table.h"
#include "client/solctl/commands.h"

namespace sol::solctl {

void explain(const std::string& prefix, const client::QueryOptions& query, bool json, bool withSource) {
  Json plans = Json::parse(client::explain(prefix, query));
  for (Json& plan : plans) {
    Json kernels = plan.value("kernels", Json::array());
    std::string sources;
    for (size_t i = 0; i < kernels.size(); ++i) {
      const std::string symbol = kernels[i]["symbol"];
      const std::string source = withSource ? client::kernelSource(symbol, query) : "";
      if (withSource) plan["kernels"][i]["source"] = source;
      if (withSource) sources += fmt::format("\n; {}\n{}", symbol, source);
      kernels[i]["symbol"] = symbol.substr(0, 9);
    }
    if (json) continue;
    plan.erase("kernels");
    fmt::print("{}\n{}{}\n", client::renderReport(plan.dump()), client::renderReport(kernels.dump()), sources);
  }
  if (json) fmt::print("{}", lineOf(plans));
}

std::string renderNetwork(std::string_view report) {
  const Json network = Json::parse(report);
  std::string text;
  for (const Json& plan : network.at("plans")) text += client::renderReport(plan.dump()) + "\n";
  return text + (network.at("graph").is_null() ? "Its graph is no longer in the cache.\n"
                                               : network.at("graph").get<std::string>());
}

}  // namespace sol::solctl
