// sol-conformance: runs the suite on one device, or on a framework's parser.
#include <CLI/CLI.hpp>
#include <fstream>
#include <numeric>

#include "conformance/suite.h"
#include "support/host/reader.h"
#include "support/text/text.h"

namespace {

using namespace sol;
using namespace sol::conformance;

struct Choice {
  std::vector<std::string> names;
  unsigned every = 1;
  unsigned schedules = 1;
  bool compileOnly = false;
  bool verbose = false;
  std::string sources;
};

std::vector<Case> chosenCases(const Choice& choice) {
  const std::vector<Case> all = allCases();
  std::vector<Case> cases;
  const auto names = [](const std::string& name, const Case& each) {
    return each.name == name || each.name.starts_with(name + "/");
  };
  for (const std::string& name : choice.names) {
    if (std::ranges::none_of(all, [&](const Case& each) { return names(name, each); }))
      fail(SOL_INVALID, "no case or group is named \"{}\"; --list shows them", name);
  }
  std::map<std::string, unsigned> seen;
  for (const Case& each : all) {
    const bool named =
        choice.names.empty() || std::ranges::any_of(choice.names, [&](const auto& name) { return names(name, each); });
    if (named && seen[each.name.substr(0, each.name.find('/'))]++ % choice.every == 0) cases.push_back(each);
  }
  return cases;
}

std::string compileOnly(const Harness& harness, const Case& which, unsigned draw,
                        const std::function<void(const Built&)>& told) try {
  told(harness.build(which.graph(), which.options, which.determinism, draw, which.sizes.back()));
  return "";
} catch (...) {
  return currentError().what();
}

int runSuite(const Harness& harness, const Choice& choice) {
  std::ofstream sources;
  if (!choice.sources.empty()) sources.open(choice.sources);
  if (!choice.sources.empty() && !sources) failSystem("cannot write " + choice.sources);
  int runs = 0;
  int failures = 0;
  for (const Case& which : chosenCases(choice)) {
    for (unsigned round = 0; round <= choice.schedules; ++round) {
      const unsigned draw = round == 0 ? 0 : std::accumulate(which.name.begin(), which.name.end(), round * 1000U);
      std::vector<std::string> schedules;
      const auto told = [&](const Built& built) {
        schedules = built.schedules;
        for (size_t i = 0; i < schedules.size(); ++i)
          sources << fmt::format("; {} {}\n{}\n", which.name, schedules[i], built.sources[i]);
        sources.flush();
      };
      const std::string found = (choice.compileOnly ? compileOnly : check)(harness, which, draw, told);
      std::erase(schedules, "");
      if (round > 0 && schedules.empty() && found.empty()) break;
      ++runs;
      failures += found.empty() ? 0 : 1;
      if (!found.empty() || choice.verbose)
        fmt::print("{} [{}]: {}\n", which.name, fmt::join(schedules, "; "), found.empty() ? "ok" : printable(found));
      std::fflush(stdout);
    }
  }
  fmt::print("{}: {} of {} {}\n", printable(viewOf(harness.device().getModel())), runs - failures, runs,
             choice.compileOnly ? "compiled" : "passed");
  return failures == 0 ? 0 : 1;
}

int runParserSuite(const std::filesystem::path& plugin, std::vector<std::string> files) {
  const std::string name = loadFramework(plugin).header.name;
  files.insert(files.begin(), "");
  size_t passed = 0;
  for (const std::string& file : files) {
    std::ifstream stream(file, std::ios::binary);
    if (!file.empty() && !stream) failSystem("cannot read " + file);
    const std::string found = checkParser(plugin, {std::istreambuf_iterator<char>(stream), {}});
    if (!found.empty()) fmt::print("{}: {}\n", file.empty() ? "nonsense" : printable(file), printable(found));
    passed += found.empty() ? 1 : 0;
  }
  fmt::print("{}: {} of {} passed\n", printable(name), passed, files.size());
  return passed == files.size() ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Compares a device plugin's kernels with SOL's interpreter.");
  std::string plugin;
  Setup setup;
  Choice choice;
  bool list = false;
  app.add_option("PLUGIN", plugin, "A device's name, or the path of its compiler half or of a framework plugin")
      ->required();
  app.add_option("CASE", choice.names, "Cases or groups of them; all by default. For a framework, models' files");
  app.add_option("--index", setup.index, "Which of the plugin's devices");
  app.add_option("--target", setup.target, "Compile for this named target");
  app.add_option("--options", setup.compilerOptions, "The plugin's compiler options");
  app.add_option("--every", choice.every, "Take one case in this many of each group")->check(CLI::Range(1, 1000));
  app.add_option("--schedules", choice.schedules, "Drawn schedules for each case, beside the heuristic ones")
      ->check(CLI::Range(0, 1000))
      ->capture_default_str();
  app.add_option("--prefer", setup.preferred, "Draw from the schedules that have this text, such as library=1");
  app.add_option("--sources", choice.sources, "Write each kernel's source to this file");
  app.add_flag("--exact", setup.exact, "Put no guards around tensors, for a tool that watches each access");
  app.add_flag("--compile-only", choice.compileOnly, "Run nothing");
  app.add_flag("--list", list, "Print the cases' names");
  app.add_flag("--verbose", choice.verbose, "Print those that pass too");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (list) {
    for (const Case& each : chosenCases(choice)) fmt::print("{}\n", each.name);
    return 0;
  }
  const bool isPath = plugin.find('/') != std::string::npos;
  setup.plugin = isPath ? std::filesystem::absolute(plugin) : pluginPath(fmt::format("sol_device_{}.so", plugin));
  if (setup.plugin.filename().string().starts_with("sol_framework_")) return runParserSuite(setup.plugin, choice.names);
  return runSuite(Harness(setup), choice);
} catch (...) {
  std::fprintf(stderr, "sol-conformance: %s\n", printable(currentError().what()).c_str());
  return 1;
}
