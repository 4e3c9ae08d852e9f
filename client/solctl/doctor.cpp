#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/solctl/commands.h"
#include "support/host/installation.h"
#include "support/host/plugin_library.h"
#include "support/os/descriptor.h"
#include "support/os/process.h"

namespace sol::solctl {
namespace {

// Kernels reach a client as a library in memory, which some machines forbid.
std::string checkLoading() {
  const Descriptor file = sealedFile("x");
  if (!std::filesystem::exists(descriptorPath(file.get())))
    fail(SOL_UNAVAILABLE, "kernels cannot be loaded without /proc");
  void* code = mmap(nullptr, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, file.get(), 0);
  if (code == MAP_FAILED) failSystem("this process may not run code from a file in memory");
  munmap(code, 1);
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(pluginFolders().front())) {
    if (entry.path().filename().string().starts_with("sol_runtime_") && entry.path().extension() == ".so")
      names.emplace_back(loadRuntime(entry.path()).header.name);
  }
  if (names.empty())
    fail(SOL_UNAVAILABLE, "{} has no runtime plugin: install SOL again", pluginFolders().front().string());
  return fmt::format("this process can load kernels for {}", fmt::join(names, ", "));
}

// Runs sol-conformance as a child, since a plugin or a driver may crash. Without `captured`, it prints as it goes.
// Returns whether it passed, and its output or the signal that killed it.
std::pair<bool, std::string> runSuite(std::vector<std::string> words, bool captured) {
  const Descriptor output(memfd_create("output", MFD_CLOEXEC));
  if (!output) failSystem("cannot run the suite");
  std::vector<std::string> variables;
  for (char** each = environ; *each != nullptr; ++each) variables.emplace_back(*each);
  words.insert(words.begin(), programPath("sol-conformance"));
  const int status = reap(spawn({words,
                                 variables,
                                 {{captured ? output.get() : STDOUT_FILENO, STDOUT_FILENO},
                                  {captured ? output.get() : STDERR_FILENO, STDERR_FILENO}}}));
  std::string detail = readWhole(output);
  if (detail.ends_with('\n')) detail.pop_back();
  if (WIFSIGNALED(status))
    detail += fmt::format("{}it died of signal {}", detail.empty() ? "" : "; ", WTERMSIG(status));
  return {status == 0, detail};
}

}  // namespace

Json diagnoseDevice(const std::string& name, unsigned index) {
  const std::string plugin = name == "x86" || name == "arm64" ? "cpu" : name;
  const auto [ok, detail] =
      runSuite({"--index", std::to_string(index), "--every", "20", "--schedules", "0", "--", plugin}, true);
  return {{"check", fmt::format("{} {}", name, index)}, {"ok", ok}, {"detail", detail}};
}

bool checkPlugin(const std::string& path, std::vector<std::string> options, const std::vector<std::string>& subjects,
                 bool json) {
  const auto located = [](const std::string& word) {
    std::error_code ignored;
    return std::filesystem::is_regular_file(word, ignored) ? std::filesystem::absolute(word).string() : word;
  };
  options.insert(options.end(), {"--", path.find('/') == std::string::npos ? located(path)
                                                                           : std::filesystem::absolute(path).string()});
  std::ranges::transform(subjects, std::back_inserter(options), located);
  const auto [ok, detail] = runSuite(options, json);
  const Json report{{"path", path}, {"ok", ok}, {"detail", detail}};
  if (json || !detail.empty()) fmt::print("{}", json ? lineOf(report) : detail + "\n");
  return ok;
}

Json diagnose() {
  Json checks = Json::array();
  const auto add = [&](std::string_view check, bool ok, const std::string& detail) {
    checks.push_back({{"check", check}, {"ok", ok}, {"detail", detail}});
  };
  try {
    add("client", true, fmt::format("SOL {}; {}", version(), checkLoading()));
  } catch (...) {
    add("client", false, currentError().what());
  }
  std::string passedOver;
  try {
    const Json health = Json::parse(
        client::report(client::Topic::Health, {.notice = [&](const std::string& text) { passedOver = text; }}));
    const Json status = Json::parse(client::status().value_or("{}"));
    add("daemon", true,
        fmt::format("SOL {} at {}, {}", status.value("version", ""), status.value("socket", ""),
                    status.value("shared", false) ? "shared between users" : "private to this user"));
    checks.insert(checks.end(), health.begin(), health.end());
  } catch (...) {
    add("daemon", false, currentError().what());
  }
  if (!passedOver.empty()) add("system daemon", !environment("SOL_CWD").empty(), passedOver);
  return checks;
}

}  // namespace sol::solctl
