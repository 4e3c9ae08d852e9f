#include "ir/loop/loop.h"

namespace sol::ir::loop {
namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {// Values.
     "constant", "symbol", "task", "thread", "round", "lane_numbers", "splat", "", "approximate", "fma", "dot",
     "quotient", "bitcast", "horizontal", "zip", "lane", "join", "shuffle", "mma",
     // Memory.
     "load", "gather", "texel", "load_fragment", "store_fragment", "store_texel", "store", "scatter", "prefetch",
     "pointer", "copy_to_shared", "commit_copies", "await_copies", "barrier",
     // Variables and control flow.
     "call", "variable", "read", "assign", "loop", "if"});
static_assert(kNames.size() == static_cast<size_t>(Code::If) + 1);

constexpr auto kFactors = std::to_array<std::string_view>({"bf16", "i16", "u8*i8", "i8", "u4*i8"});

std::string operandText(const Function& program, int id) {
  const Instruction& operand = program.instructions[id];
  return operand.code == Code::Constant ? operand.value.text(operand.dtype) : fmt::format("v{}", id);
}

void print(const Function& program, const std::vector<int>& block, const std::string& indent, std::string& text) {
  for (const int id : block) {
    const Instruction& in = program.instructions[id];
    if (in.code == Code::Constant) continue;
    const bool memory = in.code >= Code::Load && in.code <= Code::Pointer;
    const bool yields =
        in.code <= Code::LoadFragment || in.code == Code::Pointer || in.code == Code::Variable || in.code == Code::Read;
    std::vector<std::string> words;
    if (yields || in.code == Code::Loop) words.push_back(fmt::format("v{}: {}x{} =", id, nameOf(in.dtype), in.lanes));
    if (in.code != Code::Compute) words.emplace_back(kNames.at(static_cast<size_t>(in.code)));
    if (in.op != Op::Input) words.emplace_back(infoOf(in.op).name);
    if (memory) words.push_back(in.buffer == kScratch ? "scratch" : fmt::format("buffer{}", in.buffer));
    if (in.code == Code::Call) words.push_back(fmt::format("function{}", in.immediate));
    for (const int operand : in.operands) words.push_back(operandText(program, operand));
    if (in.code == Code::Zip) words.emplace_back(in.immediate == 0 ? "low" : "high");
    if (in.code == Code::Symbol) words.push_back(fmt::format("#{}", in.immediate));
    if (in.code == Code::Dot) words.emplace_back(kFactors.at(in.immediate));
    if (in.code != Code::Symbol && in.code != Code::Dot && in.code != Code::Call && in.immediate > 1)
      words.push_back(fmt::format("step {}", in.immediate));
    text += fmt::format("{}{}\n", indent, fmt::join(words, " "));
    print(program, in.body, indent + "  ", text);
    if (!in.otherwise.empty()) text += indent + "else\n";
    print(program, in.otherwise, indent + "  ", text);
  }
}

}  // namespace

std::string toText(const Function& program) {
  std::string text;
  print(program, program.body, "", text);
  for (size_t i = 0; i < program.callees.size(); ++i) {
    text += fmt::format("function{}\n", i);
    print(program.callees[i], program.callees[i].body, "  ", text);
  }
  return text;
}

}  // namespace sol::ir::loop
