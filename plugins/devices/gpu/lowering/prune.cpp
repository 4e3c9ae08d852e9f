#include <algorithm>

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {
namespace {

bool hasEffect(const Instruction& in) {
  return (in.code >= Code::StoreFragment && in.code <= Code::Barrier) || in.code >= Code::Assign;
}

class Pruner {
 public:
  explicit Pruner(Function& program) : all_(program.instructions), users_(all_.size()) {
    // Operands come before their users, and a loop's counter before its body.
    for (int id = static_cast<int>(all_.size()); id-- > 0;) {
      if (!isLive(id)) continue;
      for (const int operand : all_[id].operands) users_[operand].push_back(id);
    }
  }

  std::vector<int> block(const std::vector<int>& ids) {
    std::vector<int> kept;
    for (const int id : ids) {
      if (!isLive(id)) {
        all_[id] = {Code::Constant};
        continue;
      }
      if (isSparse(id)) {
        for (const int user : users_[id]) loadAlone(id, user, kept);
        continue;
      }
      std::vector<int> body = block(std::vector(all_[id].body));
      std::vector<int> otherwise = block(std::vector(all_[id].otherwise));
      all_[id].body = std::move(body);
      all_[id].otherwise = std::move(otherwise);
      kept.push_back(id);
    }
    return kept;
  }

 private:
  bool isLive(int id) const { return hasEffect(all_[id]) || !users_[id].empty(); }

  bool isSparse(int id) const {
    return all_[id].code == Code::Load && std::ssize(users_[id]) * 2 <= all_[id].lanes &&
           std::ranges::all_of(users_[id], [&](int user) { return all_[user].code == Code::Lane; });
  }

  // A lane follows its vector in the same block, so it can become the load.
  void loadAlone(int vector, int lane, std::vector<int>& block) {
    Instruction load = all_[vector];
    load.lanes = 1;
    if (const int64_t further = all_[lane].immediate; further != 0) {
      const DType dtype = all_[load.operands[0]].dtype;
      const auto constant = static_cast<int>(all_.size());
      all_.push_back({.code = Code::Constant, .dtype = dtype, .value = {further}});
      all_.push_back({Code::Compute, dtype, 1, {load.operands[0], constant}, Op::Add});
      block.insert(block.end(), {constant, constant + 1});
      load.operands[0] = constant + 1;
    }
    all_[lane] = std::move(load);
  }

  std::vector<Instruction>& all_;
  std::vector<std::vector<int>> users_;
};

}  // namespace

Function prune(Function program) {
  program.body = Pruner(program).block(program.body);
  return program;
}

}  // namespace sol::gpu
