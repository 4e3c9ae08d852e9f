#include "client/deploy/sources.h"

#include <algorithm>

#include "client/remote/runtime_files.h"
#include "support/crypto/checksum.h"
#include "support/host/installation.h"
#include "support/text/text.h"

namespace sol::deploy {
namespace {

constexpr size_t kLongestName = 64;
// Reserved names: NAME_open, libNAME.so or NAME.h would collide with one of the system's or of SOL's.
constexpr std::string_view kTaken =
    " assert c complex ctype dl elf errno error fcntl features float gcc gcc_s iconv limits link locale log m math "
    "memory mq "
    "poll pthread rt sched search sem shm signal sol sol_model stdarg stddef stdint stdio stdlib string strings time "
    "unistd util z ";

bool isPlain(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || (letter >= '0' && letter <= '9');
}

// Sanitizes text so that it cannot end a C comment.
std::string inComment(std::string_view text) {
  std::string safe = clipped(text, 100);
  std::ranges::replace_if(
      safe,
      [](char letter) { return !isPlain(letter) && std::string_view("_.:/ -").find(letter) == std::string_view::npos; },
      '_');
  return safe;
}

// Reads a template and substitutes each @KEY@. The values are not scanned for further keys.
std::string filled(const char* file, const std::map<std::string, std::string, std::less<>>& values) {
  const std::string form = client::contentsOf(client::runtimeFolder() / "templates" / file);
  std::string text;
  for (size_t at = 0; at < form.size(); ++at) {
    const size_t end = form[at] == '@' ? form.find('@', at + 1) : std::string::npos;
    const auto value =
        end == std::string::npos ? values.end() : values.find(std::string_view(form).substr(at + 1, end - at - 1));
    text += value == values.end() ? std::string_view(&form[at], 1) : value->second;
    if (value != values.end()) at = end;
  }
  return text;
}

// The enumerators of SolElement.
std::string enumerators() {
  std::vector<std::string> names;
  for (const DTypeInfo& info : kDTypes) {
    std::string& name = names.emplace_back("  SOL_");
    for (const char letter : info.longName) name += letter >= 'a' ? static_cast<char>(letter - 'a' + 'A') : letter;
  }
  return fmt::format("{}", fmt::join(names, ",\n"));
}

std::string constantOf(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string text = fmt::format("[{} x i8] c\"", bytes.size());
  for (const unsigned char byte : bytes) text += {'\\', kDigits[byte >> 4U], kDigits[byte & 15U]};
  return text + '"';
}

// `kind` goes before a name that is empty or starts with a digit.
std::string identifierOf(std::string_view title, std::string_view kind) {
  std::string name;
  for (const char letter : title) {
    if (isPlain(letter) || (!name.empty() && name.back() != '_')) name += isPlain(letter) ? letter : '_';
  }
  // A name that is truncated or not ASCII gets a hash suffix, so that different titles stay different.
  const bool lossy =
      name.size() > kLongestName || std::ranges::any_of(title, [](unsigned char letter) { return letter >= 0x80; });
  name.resize(std::min(name.size(), kLongestName));
  if (name.ends_with('_')) name.pop_back();
  if (name.empty() || (name.front() >= '0' && name.front() <= '9'))
    name.insert(0, fmt::format("{}{}", kind, name.empty() ? "" : "_"));
  if (lossy) name += "_" + checksum(title).substr(0, 6);
  return name;
}

std::string portsInComment(std::string_view kind, const std::vector<Port>& ports) {
  std::string text;
  for (size_t i = 0; i < ports.size(); ++i)
    text += fmt::format(" * {} {}, {}: {}\n", kind, i, inComment(ports[i].name), ports[i].type());
  return text;
}

}  // namespace

std::string nameInC(std::string_view title) {
  const std::string name = identifierOf(title, "model");
  return kTaken.find(" " + name + " ") == std::string_view::npos ? name : name + "_net";
}

std::string prefixOf(const std::string& name, std::string_view method) {
  return method.empty() ? name : name + "_" + identifierOf(method, "method");
}

std::string Sources::library() const { return fmt::format("lib{}.{}", name, isStatic ? "a" : "so"); }

std::string Sources::header() const {
  std::string methods;
  for (const Signature& method : tables.methods) {
    methods += filled("method.h.in",
                      {{"NAME", name},
                       {"METHOD", prefixOf(name, method.name)},
                       {"PORTS", portsInComment("input", method.inputs) + portsInComment("output", method.outputs)},
                       {"INPUTS", std::to_string(method.inputs.size())},
                       {"OUTPUTS", std::to_string(method.outputs.size())}});
  }
  return filled("model.h.in",
                {{"NAME", name},
                 {"VERSION", std::string(version())},
                 {"TARGETS", inComment(fmt::format("{} on {}", fmt::join(targets, " and "), system))},
                 {"STATE", tables.state.empty() ? "" : portsInComment("state", tables.state) + " *\n"},
                 {"TYPES", client::contentsOf(client::runtimeFolder() / "source/runtime/deployed/types.h")},
                 {"ELEMENTS", enumerators()},
                 {"METHODS", methods}});
}

std::string Sources::example() const {
  std::string calls;
  size_t most = 1;
  for (const Signature& method : tables.methods) {
    calls += fmt::format("  {1}run_method(model, {0}_example, {0}_shapes, {0}_run, {0}_INPUTS, {0}_OUTPUTS, files);\n",
                         prefixOf(name, method.name), &method == &tables.methods.back() ? "" : "files = ");
    most = std::max({most, method.inputs.size(), method.outputs.size()});
  }
  return filled("example.c.in", {{"NAME", name}, {"MOST_PORTS", std::to_string(most)}, {"CALLS", calls}});
}

std::string Sources::package() const {
  return filled("config.cmake.in", {{"NAME", name}, {"KIND", isStatic ? "STATIC" : "SHARED"}, {"LIBRARY", library()}});
}

std::string Sources::project() const {
  return fmt::format("set(SOL_MODEL {})\nset(SOL_MODEL_KIND {})\nset(SOL_RUNTIMES {})\n", name,
                     isStatic ? "STATIC" : "SHARED", tables.runtime);
}

std::string Sources::exports() const {
  const bool runsInPlace = std::ranges::any_of(targets, client::isProcessor);
  std::string methods;
  for (size_t i = 0; i < tables.methods.size(); ++i)
    methods +=
        filled("method.ll.in", {{"METHOD", prefixOf(name, tables.methods[i].name)}, {"NUMBER", std::to_string(i)}});
  return filled("exports.ll.in", {{"NAME", name},
                                  {"METHODS", methods},
                                  {"TRIPLE", system == "android" ? "aarch64-unknown-linux-android" : system + "-gnu"},
                                  {"TABLES", constantOf(tables.bytes)},
                                  {"CODE", constantOf(tables.code)},
                                  {"SECTION", runsInPlace ? ".text" : ".rodata"}});
}

}  // namespace sol::deploy
