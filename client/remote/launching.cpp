#include <algorithm>

#include "client/remote/command.h"
#include "client/remote/runtime_files.h"
#include "runtime/host/runtimes.h"
#include "runtime/runner/runner.h"
#include "sdk/error.h"
#include "support/text/text.h"

namespace sol::client {
namespace {

namespace fs = std::filesystem;

// The runner, and then the runtime half if it needs one. `machine` is the output of `uname -m`.
std::vector<fs::path> filesFor(const std::string& machine, const std::string& runtime) {
  const bool known = machine == "x86_64" || machine == "aarch64";
  const std::string system = machine + "-linux";
  const bool alone = runtime == SOL_HOST_RUNTIME;
  if (!known)
    fail(SOL_UNSUPPORTED, "the other machine is {}, and SOL runs on x86_64 and aarch64",
         printable(clipped(machine, 40)));
  if (const auto plain = alone ? runtimeFileFor(system, "sol-runner-static") : std::nullopt) return {*plain};
  const auto runner = runtimeFileFor(system, "sol-runner");
  const auto half = alone ? std::nullopt : runtimeHalf(system, runtime);
  if (!runner || (!alone && !half)) {
    fail(SOL_UNAVAILABLE,
         "this installation has no runner for {} on {}; build one from {}, and end the command with its path", runtime,
         system, (runtimeFolder() / "source").string());
  }
  return alone ? std::vector{*runner} : std::vector{*runner, *half};
}

// A shell may read ahead, so each file is sent only once it is asked for.
void sendRunner(RemoteCommand& shell, const std::string& runtime, const Waiting& waiting) {
  shell.write("echo; echo SOL machine $(uname -m)\n");
  const std::vector<fs::path> files = filesFor(shell.awaitLine("SOL machine ", waiting), runtime);
  std::vector<std::string> contents;
  std::string script = R"(folder=$(mktemp -d) && cd "$folder")";
  for (const fs::path& file : files) {
    script += fmt::format(" && echo SOL ready && head -c {} >{}", contents.emplace_back(contentsOf(file)).size(),
                          &file == files.data() ? "sol-runner" : file.filename().string());
  }
  shell.write(script + R"( && chmod +x sol-runner && ./sol-runner; status=$?; cd /; rm -rf "$folder"; exit $status)"
                       "\n");
  for (const std::string& bytes : contents) {
    shell.awaitLine("SOL ready", waiting);
    shell.write(bytes);
  }
}

}  // namespace

Launched launchRunner(const std::string& via, const std::string& runtime, const Waiting& waiting) {
  std::vector<std::string> words = wordsOf(via);
  const std::string program = fs::path(words.front()).filename();
  const bool named = std::ranges::any_of(words, [](const std::string& word) {
    return word.ends_with("sol-runner") || word.ends_with("sol-runner-static");
  });
  const bool emulated = program.starts_with("qemu-");
  if (!named)
    words.push_back(emulated ? filesFor(program.substr(5, program.find('-', 5) - 5), runtime).front().string() : "sh");
  auto command = std::make_unique<RemoteCommand>(words, fmt::format("`{}`", printable(clipped(via, 200))));
  if (!named && !emulated) sendRunner(*command, runtime, waiting);
  const std::string greeting = command->awaitLine(SOL_RUNNER_GREETING, waiting);
  if (!greeting.starts_with(SOL_RUNNER_VERSION " "))
    command->abandon(fmt::format("its runner is \"{}\", and this SOL needs version {}",
                                 printable(clipped(greeting, 40)), SOL_RUNNER_VERSION));
  return {std::move(command), greeting.substr(greeting.find(' ') + 1)};
}

}  // namespace sol::client
