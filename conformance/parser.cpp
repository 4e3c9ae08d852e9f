// The suite for a framework plugin.
#include <random>

#include "conformance/suite.h"
#include "ir/core/limits.h"
#include "ir/wire/serialize.h"
#include "sdk/schemas/graph.capnp.h"

namespace sol::conformance {
namespace {

constexpr int kSpoilings = 200;

// It may refuse, with a message. It must not crash, blame itself, or give a graph that cannot be read.
void offer(const SolFrameworkPlugin& plugin, const std::string& bytes) {
  std::string graph;
  try {
    graph = callPlugin(plugin.parse, borrow(bytes));
  } catch (const Error& error) {
    if (*error.what() == '\0') fail(SOL_INVALID, "it refuses {} bytes without a message", bytes.size());
    if (error.status() == SOL_INTERNAL)
      fail(SOL_INVALID, "it takes bad input for a fault of its own: {}", error.what());
    return;
  }
  if (Decoded<wire::Graph>(graph)->getRefusals().size() == 0) ir::fromBytes(graph);
}

}  // namespace

std::string checkParser(const std::filesystem::path& path, const std::string& model) try {
  const SolFrameworkPlugin& plugin = loadFramework(path);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): a failure should repeat.
  if (!model.empty()) {
    const auto network = [&] {
      return toBytes(ir::checkedNetwork(callPlugin(plugin.parse, borrow(model)), ir::kMaxNodes));
    };
    if (const std::string first = network(); first != network()) return "it gives another network the second time";
  }
  for (int i = 0; i < kSpoilings; ++i) {
    std::string spoilt =
        model.empty() ? std::string(i, ' ') : model.substr(0, i % 2 == 0 ? model.size() : random() % model.size());
    for (size_t changes = model.empty() ? i : 1; changes > 0 && !spoilt.empty(); --changes)
      spoilt[random() % spoilt.size()] = static_cast<char>(random());
    offer(plugin, spoilt);
  }
  return "";
} catch (...) {
  return currentError().what();
}

}  // namespace sol::conformance
