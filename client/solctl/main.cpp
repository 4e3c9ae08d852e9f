#include <CLI/CLI.hpp>

#include "client/reports/table.h"
#include "client/solctl/commands.h"
#include "sdk/error.h"
#include "support/crypto/signing.h"
#include "support/host/installation.h"
#include "support/text/quantity.h"
#include "support/text/text.h"

namespace sol::solctl {
namespace {

// The options and arguments of all commands.
struct Choices {
  client::QueryOptions query;
  bool json = false;
  bool prometheus = false;
  bool source = false;
  bool once = false;
  bool exhaustive = false;
  bool unverified = false;
  unsigned index = 0;
  unsigned every = 1;
  std::vector<std::string> subjects;
  std::string time;
  std::string subject;
  std::string unusedFor;
  std::string keep;
  ModelJob job;
};

// A failure to parse is an error in the command line.
template <class Value>
Value parseOption(Value (*parse)(std::string_view), const std::string& text) try {
  return parse(text);
} catch (const Error& error) {
  throw CLI::ValidationError(error.what());
}

class Solctl {
 public:
  Solctl() {
    choices_.query.notice = [this](const std::string& text) {
      if (std::exchange(noticed_, text) != text) fmt::print(stderr, "solctl: warning: {}\n", printable(text));
    };
    app_.set_version_flag("--version", std::string(version()));
    app_.require_subcommand(1);
    addDaemonCommands();
    addCacheCommands(*app_.add_subcommand("cache", "Look at the cache, or tidy it")->require_subcommand(1));
    addKeyCommands(*app_.add_subcommand("keys", "Make and show the keys that sign entries")->require_subcommand(1));
    addModelCommands();
    addTuningCommands();
  }

  int run(int argc, char** argv) {
    if (argc > 1 && std::string_view(argv[1]) == "--complete") return complete({argv + 2, argv + argc});
    try {
      app_.parse(argc, argv);
    } catch (const CLI::RequiredError& error) {
      const std::vector<std::string> unknown = app_.remaining(true);
      app_.exit(unknown.empty() ? CLI::Error(error) : CLI::Error(CLI::ExtrasError(unknown)));
      return 2;
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    return failed_ ? 1 : 0;
  }

 private:
  // For the shells' completion scripts: prints the commands and options that may follow these words.
  int complete(const std::vector<std::string>& words) const {
    const CLI::App* command = &app_;
    for (const std::string& word : words) {
      const auto named = command->get_subcommands([&](const CLI::App* each) { return each->get_name() == word; });
      if (!named.empty()) command = named.front();
    }
    for (const CLI::App* each : command->get_subcommands({})) fmt::print("{}\n", each->get_name());
    for (const CLI::Option* option : command->get_options()) {
      for (const std::string& name : option->get_lnames()) fmt::print("--{}\n", name);
    }
    return 0;
  }

  CLI::App* add(CLI::App& parent, const std::string& name, const std::string& help, std::function<void()> action) {
    CLI::App* command = parent.add_subcommand(name, help)->callback(std::move(action));
    command->add_flag("--json", choices_.json, "Print JSON");
    return command;
  }

  CLI::App* addScoped(CLI::App& parent, const std::string& name, const std::string& help,
                      std::function<void()> action) {
    CLI::App* command = add(parent, name, help, std::move(action));
    command->add_flag("--all", choices_.query.all, "Every user's, and not only yours; for administrators");
    return command;
  }

  void require(CLI::App* command, const std::string& name, const std::string& help) {
    command->add_option(name, choices_.subject, help)->required();
  }

  void print(const std::string& report, std::string (*render)(std::string_view) = client::renderReport) const {
    fmt::print("{}", choices_.json ? lineOf(Json::parse(report)) : render(report));
  }

  std::function<void()> printing(client::Topic topic) {
    return [this, topic] { print(client::report(topic, choices_.query)); };
  }

  void addDaemonCommands() {
    CLI::App* status = add(app_, "status", "Show the running daemon; fails if there is none", [this] {
      const std::optional<std::string> report = client::status(choices_.query.notice);
      if (!report) fail(SOL_UNAVAILABLE, "no daemon is running at {}", client::socketPath());
      print(*report, choices_.prometheus ? metricsOf : client::renderReport);
    });
    status->add_flag("--prometheus", choices_.prometheus, "Print Prometheus's text format")->excludes("--json");
    addScoped(app_, "top", "Watch the jobs, the hit rate and the compile time saved", [this] {
      if (choices_.json) return print(client::report(client::Topic::Activity, choices_.query));
      top(choices_.query, choices_.once);
    })->add_flag("--once", choices_.once, "Print once, even on a terminal");
    CLI::App* doctor =
        add(app_, "doctor", "Check the client, the daemon, its plugins and its store; fails if any is failing", [this] {
          Json checks = diagnose();
          if (!choices_.subject.empty()) checks.push_back(diagnoseDevice(choices_.subject, choices_.index));
          failed_ =
              std::any_of(checks.begin(), checks.end(), [](const Json& check) { return !check.value("ok", false); });
          print(textOf(checks));
        });
    doctor->add_option("--device", choices_.subject, "Also run kernels on this device, and check their results")
        ->type_name("NAME");
    doctor->add_option("--index", choices_.index, "Which of the devices of that name")->needs("--device");
    addPluginCommands();
    add(app_, "devices", "List the devices, and why any cannot run", printing(client::Topic::Devices));
    CLI::App* explaining =
        addScoped(app_, "explain", "Show a compiled network's kernels, and why it was compiled",
                  [this] { explain(choices_.subject, choices_.query, choices_.json, choices_.source); });
    require(explaining, "HASH", "The start of the network's hash");
    explaining->add_flag("--source", choices_.source, "Add the generated code");
    app_.add_subcommand("stop", "Let the daemon finish its jobs, and wait until it has exited")->callback([] {
      fmt::print("{}\n", client::stop() ? "stopped" : "no daemon was running");
    });
  }

  void addPluginCommands() {
    CLI::App* plugins = add(app_, "plugins", "List the framework and device plugins, and why any did not load", [this] {
                          if (app_.get_subcommand("plugins")->get_subcommands().empty())
                            printing(client::Topic::Plugins)();
                        })->require_subcommand(0, 1);
    add(*plugins, "reload", "Look at the plugin folders again, while clients go on; for administrators",
        [this] { print(client::reloadPlugins(choices_.query.notice)); });
    CLI::App* checking = add(*plugins, "check", "Run the conformance suite on a plugin; fails if it does", [this] {
      failed_ = !checkPlugin(choices_.subject,
                             {"--index", std::to_string(choices_.index), "--every", std::to_string(choices_.every)},
                             choices_.subjects, choices_.json);
    });
    require(checking, "PATH", "A device's compiler half, or a framework plugin");
    checking->add_option("SUBJECT", choices_.subjects,
                         "For a device, only these cases. For a framework, models to parse");
    checking->add_option("--index", choices_.index, "Which of the plugin's devices");
    checking->add_option("--every", choices_.every, "Take one case in this many")->check(CLI::Range(1, 1000));
    app_.add_subcommand("prefix", "Print the folder with SOL's headers and libraries, for CMAKE_PREFIX_PATH")
        ->callback([] { fmt::print("{}\n", installationRoot().string()); });
  }

  void addCacheCommands(CLI::App& cache) {
    addScoped(cache, "list", "List the compiled networks", printing(client::Topic::CacheList));
    addScoped(cache, "stats", "Count the entries of each kind", printing(client::Topic::CacheStats));
    require(addScoped(cache, "show", "Show a network's plans and its graph",
                      [this] { print(client::show(choices_.subject, choices_.query), renderNetwork); }),
            "HASH", "The start of the network's hash");
    addScoped(cache, "clear", "Make your next requests compile afresh, and free what nobody else holds", [this] {
      client::clearCache({}, choices_.query);
      fmt::print("{}\n", choices_.json ? R"({"cleared":true})" : "cleared");
    });
    CLI::App* pruning =
        addScoped(cache, "prune", "Let go of old entries: by default, those unused for 30 days", [this] { prune(); });
    pruning->add_option("--unused-for", choices_.unusedFor, "Those unused for this long, such as 7d")
        ->type_name("TIME");
    pruning->add_option("--keep", choices_.keep, "The least recently used, down to this size, such as 2G")
        ->type_name("SIZE");
    addScoped(cache, "verify", "Read every entry, and drop those that are damaged; fails if any was", [this] {
      const std::string report = client::verify(choices_.query);
      failed_ = Json::parse(report).value("damaged", 0) > 0;
      print(report);
    });
    require(addScoped(cache, "export", "Write the entries to a file",
                      [this] { print(client::exportCache(choices_.subject, choices_.query)); }),
            "FILE", "The file to write");
    CLI::App* importing =
        add(cache, "import", "Add an export's entries, which are machine code; for administrators",
            [this] { print(client::importCache(choices_.subject, choices_.query.notice, choices_.unverified)); });
    require(importing, "FILE", "An export that you trust");
    importing->add_flag("--unverified", choices_.unverified, "Take entries that no trusted key has signed");
  }

  void addKeyCommands(CLI::App& keys) {
    const auto show = [this](const SigningKey& key) { print(Json{{"public", key.publicKey().text()}}.dump()); };
    require(add(keys, "generate", "Write a new signing key, and print its public key",
                [this, show] { show(SigningKey::generate(choices_.subject)); }),
            "FILE", "A new file, which stays secret");
    add(keys, "show", "Print a file's public key, or the daemon's own and those that it trusts", [this, show] {
      if (choices_.subject.empty()) return print(client::report(client::Topic::Keys, choices_.query));
      show(SigningKey::read(choices_.subject));
    })->add_option("FILE", choices_.subject, "A signing key");
  }

  void addModelOptions(CLI::App* command) {
    ModelJob& job = choices_.job;
    command->add_option("-i,--input", job.inputs, "A .npy file, by its input's name or in order, or a .npz file")
        ->type_name("[NAME=]FILE")
        ->allow_extra_args(false);
    command->add_option("--shape", job.shapes, "In place of an input, zeros of this shape")
        ->type_name("NAME=1,3,224,224")
        ->allow_extra_args(false);
    command
        ->add_option("--target,--device", job.device,
                     "A device, or a target such as nvidia:sm_90 that need not be here")
        ->type_name("NAME");
    command->add_option("--via", job.via, "The device is another machine's, behind a command such as \"ssh board\"")
        ->type_name("COMMAND")
        ->check([](const std::string& text) { return text.empty() ? "the command is empty" : ""; });
    command->add_option("--index", job.index, "Which of the devices of that name");
    command->add_option("--threads", job.threads, "On the CPU; by default, one for each core")
        ->check(CLI::Range(1, 4096));
    command->add_option("--budget", job.budgetSeconds, "Seconds of tuning for a first compile")
        ->check(CLI::NonNegativeNumber)
        ->capture_default_str();
    command->add_flag("--no-autotuning{false}", job.autotuning, "Take the heuristic schedules");
  }

  void addModelCommands() {
    CLI::App* compiling = add(app_, "compile", "Compile an ONNX model into the cache",
                              [this] { print(compileModel(choices_.subject, choices_.job, choices_.query)); });
    CLI::App* running = add(app_, "run", "Run an ONNX model on .npy or .npz files",
                            [this] { print(runModel(choices_.subject, choices_.job, choices_.query)); });
    CLI::App* deploying = add(app_, "deploy", "Write an ONNX model as a C library that needs nothing of SOL's",
                              [this] { print(deployModel(choices_.subject, choices_.job, choices_.query)); });
    deploying->add_option("-o,--output", choices_.job.folder, "Where its files go")
        ->type_name("FOLDER")
        ->capture_default_str();
    deploying->add_option("--name", choices_.job.name, "Of its files and symbols; by default, the model's file's");
    deploying->add_option("--system", choices_.job.system,
                          "x86_64-linux, aarch64-linux or android, if the target does not say");
    deploying->add_flag("--static", choices_.job.isStatic, "Write a static library, and not a shared one");
    for (CLI::App* command : {compiling, running, deploying}) {
      require(command, "MODEL", "The model's file");
      command->add_option("INPUTS", choices_.job.files, "As with --input");
      addModelOptions(command);
    }
    running->add_option("-o,--output", choices_.job.folder, "Where each output goes, as NAME.npy")
        ->type_name("FOLDER")
        ->capture_default_str();
  }

  void addTuningCommands() {
    CLI::App* tuning =
        add(app_, "tune", "Search further for a network's schedules and layouts; it goes on where it stopped", [this] {
          const double seconds = choices_.time.empty() ? HUGE_VAL : parseOption(parseSeconds, choices_.time);
          const std::vector<std::string> hashes = hashesOf(choices_.subject, choices_.job, choices_.query);
          Json plans = Json::array();
          for (const std::string& hash : hashes) {
            const Json own = tuneInSlices(hash, choices_.exhaustive, seconds / hashes.size(), choices_.query,
                                          remoteOf(choices_.job));
            plans.insert(plans.end(), own.begin(), own.end());
          }
          print(textOf(plans));
        });
    require(tuning, "MODEL-OR-HASH", "An ONNX model's file, or the start of a network's hash");
    addModelOptions(tuning);
    tuning->add_flag("--exhaustive", choices_.exhaustive,
                     "Try every schedule, and not only the neighbours of the best");
    tuning->add_option("--time", choices_.time, "Stop after about this long, such as 10m")->type_name("TIME");
    CLI::App& records = *app_.add_subcommand("tuning", "Move tuning records between machines")->require_subcommand(1);
    require(addScoped(records, "export", "Write the records to a JSON file, without the provisional ones",
                      [this] { print(client::exportTuning(choices_.subject, choices_.query)); }),
            "FILE", "The file to write");
    require(add(records, "import", "Add the records of such a file; for administrators",
                [this] { print(client::importTuning(choices_.subject, choices_.query.notice)); }),
            "FILE", "The file to read");
  }

  void prune() const {
    double seconds = HUGE_VAL;
    uint64_t bytes = UINT64_MAX;
    if (!choices_.unusedFor.empty() && std::isdigit(static_cast<unsigned char>(choices_.unusedFor.back())) != 0) {
      throw CLI::ValidationError(
          fmt::format("--unused-for {0} needs a unit, as in {0}d or {0}h", printable(choices_.unusedFor)));
    }
    if (!choices_.keep.empty()) bytes = parseOption(parseBytes, choices_.keep);
    if (!choices_.unusedFor.empty() || choices_.keep.empty())
      seconds = parseOption(parseSeconds, choices_.unusedFor.empty() ? "30d" : choices_.unusedFor);
    print(client::prune(seconds, bytes, choices_.query));
  }

  CLI::App app_{"Looks at SOL's daemon and its cache. SOL_SOCKET or SOL_CWD chooses another daemon.", "solctl"};
  Choices choices_;
  std::string noticed_;
  bool failed_ = false;
};

}  // namespace
}  // namespace sol::solctl

int main(int argc, char** argv) try { return sol::solctl::Solctl().run(argc, argv); } catch (...) {
  std::fprintf(stderr, "solctl: %s\n", sol::printable(sol::currentError().what()).c_str());
  return 1;
}
