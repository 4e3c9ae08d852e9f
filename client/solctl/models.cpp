#include <algorithm>
#include <charconv>

#include "client/deploy/deploy.h"
#include "client/program/model.h"
#include "client/solctl/casts.h"
#include "client/solctl/commands.h"
#include "client/solctl/npy.h"
#include "client/solctl/npz.h"

namespace sol::solctl {
namespace {

namespace fs = std::filesystem;
using program::Array;

std::vector<int64_t> shapeIn(std::string_view text) {
  std::vector<int64_t> shape;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find_first_of(",x"));
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), shape.emplace_back());
    if (error != std::errc() || end != word.data() + word.size() || shape.back() < 0)
      fail(SOL_INVALID, "\"{}\" is not a shape, such as 1,3,224,224", text);
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  return shape;
}

client::CompileRequest settingsOf(const client::Model& model, const ModelJob& job) {
  client::CompileRequest settings = model.settings();
  settings.autotuning = job.autotuning;
  settings.budgetSeconds = job.budgetSeconds;
  return settings;
}

std::vector<NamedArray> arraysIn(const std::string& file) {
  return isNpz(file) ? readNpz(file) : std::vector<NamedArray>{{"", readNpy(file)}};
}

// A model with the inputs that were typed for it.
class Command {
 public:
  Command(const std::string& path, const ModelJob& job, const client::QueryOptions& query)
      : model_(client::Model::open(path)),
        program_(model_.program),
        job_(job),
        plans_(settingsOf(model_, job), {.notice = query.notice}) {
    if (!program_) {
      if (!job.shapes.empty()) fail(SOL_INVALID, "a {} model takes files, and no shapes", model_.framework);
      for (const auto* list : {&job.inputs, &job.files}) {
        for (const std::string& file : *list)
          std::ranges::transform(arraysIn(file), std::back_inserter(inputs_), &NamedArray::array);
      }
      return;
    }
    ports_ = Json::parse(program_->ports);
    inputs_.resize(program_->inputs.size());
    for (const auto* list : {&job.inputs, &job.files}) {
      for (const std::string& given : *list) addFile(given);
    }
    real_ = std::ranges::all_of(inputs_, [](const Array& x) { return x.data != nullptr; });
    for (const std::string& given : job.shapes) {
      const auto [position, text] = claim(given);
      inputs_[position] = Array::zeros(dtypeAt(position), shapeIn(text));
    }
  }

  // With real inputs, it can reach the plans that depend on values.
  Json compile() {
    const client::Place place = findPlace();
    if (!program_) {
      plans_.compile(client::requestFor(model_, inputs_), place);
      return report(0);
    }
    addExamples();
    const program::Runner network(program_, live_, {});
    bool complete = network.compile(inputs_, program::Planner::of(plans_, place));
    if (!complete && real_ && (place.remote || job_.device.find(':') == std::string::npos)) {
      network.run(inputs_, program::Planner::of(plans_, place));
      complete = true;
    }
    if (!complete && plans_.observer().notice)
      plans_.observer().notice(
          "some of the model's plans depend on its inputs' values, and are compiled when it runs; --input gives those");
    return report(0);
  }

  Json deploy() {
    const deploy::Options options{job_.name.empty() ? fs::path(model_.name).stem().string() : job_.name,
                                  job_.folder,
                                  {job_.device, job_.system, job_.via, job_.index, job_.threads},
                                  job_.isStatic};
    const Json description = Json::parse(deploy::deploy(deploy::Module::of(frozenModel()), options, plans_));
    Json result = report(0);
    for (const char* const key : {"name", "system", "targets"}) result[key] = description[key];
    for (const char* const key : {"library", "weights"})
      result[key] = (fs::path(job_.folder) / description[key].get<std::string>()).string();
    return result;
  }

  Json run() {
    const std::vector<Array> outputs = results();
    if (std::error_code error; fs::create_directories(job_.folder, error), error)
      fail(SOL_INVALID, "cannot make {}: {}", job_.folder, error.message());
    Json result = report(1);
    std::set<std::string> taken;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string name = program_ ? program_->outputs[i] : fmt::format("output_{}", i);
      std::string stem = name.substr(0, 200);
      const auto isOdd = [](unsigned char letter) {
        return std::isalnum(letter) == 0 && letter != '.' && letter != '-';
      };
      std::ranges::replace_if(stem, isOdd, '_');
      if (stem.empty() || stem[0] == '.' || stem[0] == '-') stem.insert(0, "_");
      while (!taken.insert(stem).second) stem += fmt::format("_{}", i);
      const fs::path file = fs::path(job_.folder) / (stem + ".npy");
      const Array numbers = asNumbers(outputs[i], codingOf("outputs", i));
      writeNpy(file, numbers);
      result["outputs"].push_back({{"name", name}, {"type", numbers.text()}, {"file", file.string()}});
    }
    return result;
  }

 private:
  client::Place findPlace() const { return client::findPlace(job_.device, job_.index, job_.threads, job_.via); }

  std::vector<Array> results() {
    for (size_t i = 0; program_ && i < program_->inputs.size(); ++i) {
      const program::Port& port = program_->inputs[i];
      if (!inputs_[i].data)
        fail(SOL_INVALID, "the input \"{0}\" is missing; give {1} as --input \"{0}=FILE.npy\"", port.name, port.text());
    }
    const client::Place place = findPlace();
    if (program_) return program::Runner(program_, live_, {}).run(inputs_, program::Planner::of(plans_, place));
    return client::runWhole(*plans_.load(client::requestFor(model_, inputs_), place), inputs_);
  }

  deploy::FrozenModel frozenModel() try {
    if (!live_.empty())
      fail(SOL_INVALID, "\"{}\" is a weight, which keeps its value", program_->stored[live_.front()].name);
    if (program_) addExamples();
    std::vector<deploy::Tensor> inputs;
    std::vector<int> origins;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      inputs.push_back({program_ ? program_->inputs[i].name : fmt::format("input_{}", i), inputs_[i]});
      origins.push_back(i);
    }
    if (program_) return deploy::frozenModelOf(program_, {}, inputs, inputs_, origins);
    return {model_.bytes, inputs, {}, {origins.begin(), origins.end()}};
  } catch (const Error& error) {
    fail(error.status(), "{} cannot be deployed: {}", model_.name, error.what());
  }

  void addExamples() {
    for (size_t i = 0; i < program_->inputs.size(); ++i) {
      if (!inputs_[i].data) inputs_[i] = exampleOf(program_->inputs[i]);
    }
  }

  // The positions after the model's inputs are those of the weights that are replaced.
  const program::Stored& weightAt(size_t position) const {
    return program_->stored[live_[position - program_->inputs.size()]];
  }

  DType dtypeAt(size_t position) const {
    return position < program_->inputs.size() ? program_->inputs[position].dtype : weightAt(position).array.dtype;
  }

  std::string nameAt(size_t position) const {
    return position < program_->inputs.size() ? program_->inputs[position].name : weightAt(position).name;
  }

  std::string codingOf(const char* ports, size_t position) const {
    return program_ && position < ports_.at(ports).size() ? ports_.at(ports).at(position).value("coding", "") : "";
  }

  void setInput(size_t position, const Array& given) {
    inputs_[position] = asInput(given, dtypeAt(position), codingOf("inputs", position), nameAt(position));
  }

  // An archive without NAME= gives all its arrays. With it, it gives the array of that name, or else its only one.
  void addFile(const std::string& given) {
    if (isNpz(given)) {
      for (const auto& [name, array] : readNpz(given)) setInput(claimFor(name, given), array);
      return;
    }
    const auto [position, file] = claim(given);
    const std::vector<NamedArray> arrays = arraysIn(file);
    const auto named = std::ranges::find(arrays, nameAt(position), &NamedArray::name);
    if (named == arrays.end() && arrays.size() > 1)
      fail(SOL_INVALID, "{} has several arrays, and none is named \"{}\"", file, nameAt(position));
    setInput(position, named == arrays.end() ? arrays.front().array : named->array);
  }

  // The input for an archive's array. Those that NumPy has numbered, for want of a name, go in order.
  size_t claimFor(const std::string& name, const std::string& archive) {
    if (const std::optional<size_t> position = claimNamed([&](const std::string& own) { return own == name; }))
      return *position;
    const auto free = std::ranges::find_if(inputs_, [](const Array& x) { return !x.data; });
    if (free == inputs_.end() || !name.starts_with("arr_"))
      fail(SOL_INVALID, "{}: no input is left for its array \"{:.200}\"; the model has {}", archive, name,
           inputsText());
    return free - inputs_.begin();
  }

  // The position of the input, or of the replaceable weight, whose name matches.
  std::optional<size_t> claimNamed(const std::function<bool(const std::string&)>& matches) {
    for (size_t position = 0; position < inputs_.size(); ++position) {
      if (!matches(nameAt(position))) continue;
      if (inputs_[position].data) fail(SOL_INVALID, "the input \"{}\" is given twice", nameAt(position));
      return position;
    }
    const auto stored =
        std::ranges::find_if(program_->stored, [&](const auto& each) { return each.optional && matches(each.name); });
    if (stored == program_->stored.end()) return std::nullopt;
    live_.push_back(stored - program_->stored.begin());
    inputs_.emplace_back();
    return inputs_.size() - 1;
  }

  // Parses NAME=REST into the input's position and REST. Without a name, it takes the first input that has no value.
  std::pair<size_t, std::string> claim(const std::string& given) {
    if (const auto position = claimNamed([&](const std::string& name) { return given.starts_with(name + "="); }))
      return {*position, given.substr(nameAt(*position).size() + 1)};
    const auto free = std::ranges::find_if(inputs_, [](const Array& x) { return !x.data; });
    if (std::error_code ignored;
        free != inputs_.end() && (given.find('=') == std::string::npos || fs::exists(given, ignored)))
      return {free - inputs_.begin(), given};
    fail(SOL_INVALID, "no input is left for \"{}\"; the model has {}", given, inputsText());
  }

  std::string inputsText() const {
    std::vector<std::string> all;
    for (const program::Port& each : program_->inputs)
      all.push_back(fmt::format("\"{}\" ({})", each.name, each.text()));
    return fmt::format("{}", fmt::join(all, ", "));
  }

  // A variable batch is 1. Any other variable size decides which schedules are tuned, so the user has to give it.
  static Array exampleOf(const program::Port& port) {
    std::vector<int64_t> shape;
    for (const auto& [size, name] : port.shape.value_or(std::vector<program::Port::Dimension>(2)))
      shape.push_back(size < 0 && shape.empty() ? 1 : size);
    if (std::ranges::count(shape, -1) == 0) return Array::zeros(port.dtype, shape);
    std::ranges::replace(shape, -1, 128);
    fail(SOL_INVALID, "the input \"{0}\" is {1}; give a typical shape, as in --shape \"{0}={2}\"", port.name,
         port.text(), fmt::join(shape, ","));
  }

  Json report(int calls) const {
    Json result{{"model", model_.name},
                {"networks", plans_.hashes()},
                {"compiled_calls", calls},
                {"eager_calls", 0},
                {"fallback_ops", 0}};
    for (const auto& [name, count] : plans_.counters().list()) result[name] = count;
    return result;
  }

  client::Model model_;
  std::shared_ptr<program::Program> program_;
  Json ports_;
  const ModelJob& job_;
  client::PlanSource plans_;
  std::vector<Array> inputs_;
  std::vector<size_t> live_;
  bool real_ = false;
};

}  // namespace

std::string compileModel(const std::string& path, const ModelJob& job, const client::QueryOptions& query) {
  return textOf(Command(path, job, query).compile());
}

std::string runModel(const std::string& path, const ModelJob& job, const client::QueryOptions& query) {
  return textOf(Command(path, job, query).run());
}

std::string deployModel(const std::string& path, const ModelJob& job, const client::QueryOptions& query) {
  return textOf(Command(path, job, query).deploy());
}

std::optional<uint32_t> remoteOf(const ModelJob& job) {
  return job.via.empty() ? std::nullopt : client::findPlace(job.device, job.index, job.threads, job.via).remote;
}

std::vector<std::string> hashesOf(const std::string& subject, const ModelJob& job, const client::QueryOptions& query) {
  std::error_code ignored;
  if (subject.find_first_of("./") == std::string::npos && !fs::is_regular_file(subject, ignored)) return {subject};
  return Command(subject, job, query).compile().at("networks");
}

}  // namespace sol::solctl
