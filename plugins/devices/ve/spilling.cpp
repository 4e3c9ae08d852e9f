#include "plugins/devices/ve/spilling.h"

#include <llvm/ADT/SetVector.h>
#include <llvm/Analysis/LoopInfo.h>
#include <llvm/IR/Dominators.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Instructions.h>
#include <llvm/Transforms/Utils/BasicBlockUtils.h>
#include <llvm/Transforms/Utils/Local.h>

#include <cmath>

namespace sol::ve {
namespace {

using llvm::BasicBlock;
using llvm::Instruction;
using Live = llvm::SetVector<Instruction*>;

// Of 64. The rest are for reloaded operands, and for the copies at a loop's end.
constexpr size_t kMostLive = 48;

Instruction* vectorIn(llvm::Value* value) {
  const bool isVector = value->getType()->isVectorTy() && value->getType()->getScalarType()->isDoubleTy();
  return isVector ? llvm::dyn_cast<Instruction>(value) : nullptr;
}

class Spiller {
 public:
  explicit Spiller(llvm::Function& function) {
    const llvm::DominatorTree tree(function);
    const llvm::LoopInfo loops(tree);
    for (Instruction& each : llvm::instructions(function)) {
      if (vectorIn(&each) == nullptr) continue;
      const auto weight = [&](const BasicBlock* block) { return std::pow(8, loops.getLoopDepth(block)); };
      costs_[&each] = weight(each.getParent());
      for (const llvm::Use& use : each.uses()) costs_[&each] += weight(follow(each, use));
    }
    for (BasicBlock& block : function) choose(block);
  }

  Live spilled;

 private:
  // Marks the value as live on each way from its making to that use, and returns the use's block.
  BasicBlock* follow(Instruction& value, const llvm::Use& use) {
    auto* phi = llvm::dyn_cast<llvm::PHINode>(use.getUser());
    BasicBlock* const first =
        phi != nullptr ? phi->getIncomingBlock(use) : llvm::cast<Instruction>(use.getUser())->getParent();
    if (phi != nullptr) atEnd_[first].insert(&value);
    for (llvm::SmallVector<BasicBlock*> open{first}; !open.empty();) {
      BasicBlock* block = open.pop_back_val();
      if (block == value.getParent()) continue;
      for (BasicBlock* before : llvm::predecessors(block)) {
        if (atEnd_[before].insert(&value)) open.push_back(before);
      }
    }
    return first;
  }

  void choose(BasicBlock& block) {
    Live live;
    const auto add = [&](Instruction* value) {
      if (value == nullptr || spilled.contains(value) || !live.insert(value) || live.size() <= kMostLive) return;
      Instruction* cheapest =
          *llvm::min_element(live, [&](Instruction* a, Instruction* b) { return costs_[a] < costs_[b]; });
      spilled.insert(cheapest);
      live.remove(cheapest);
    };
    for (Instruction* value : atEnd_[&block]) add(value);
    for (Instruction& each : llvm::reverse(block)) {
      if (llvm::isa<llvm::PHINode>(each)) break;
      live.remove(&each);
      for (llvm::Value* operand : each.operands()) add(vectorIn(operand));
    }
  }

  llvm::DenseMap<Instruction*, double> costs_;
  llvm::DenseMap<BasicBlock*, Live> atEnd_;
};

}  // namespace

void spillVectors(llvm::Function& function) {
  llvm::SplitAllCriticalEdges(function);
  const Live spilled = Spiller(function).spilled;
  for (Instruction* value : spilled) {
    if (value->use_empty()) continue;
    llvm::DemoteRegToStack(*value);
    if (auto* phi = llvm::dyn_cast<llvm::PHINode>(value)) llvm::DemotePHIToStack(phi);
  }
  // Each stays where it is, and as close to its one use as can be.
  for (Instruction& each : llvm::make_early_inc_range(llvm::instructions(function))) {
    if (auto* store = llvm::dyn_cast<llvm::StoreInst>(&each);
        store != nullptr && store->getValueOperand()->getType()->isVectorTy())
      store->setVolatile(true);
    auto* load = llvm::dyn_cast_or_null<llvm::LoadInst>(vectorIn(&each));
    if (load == nullptr || load->isVolatile()) continue;
    load->setVolatile(true);
    auto* user = load->hasOneUse() ? llvm::dyn_cast<llvm::StoreInst>(load->user_back()) : nullptr;
    if (user != nullptr && user->getParent() == load->getParent()) load->moveBefore(user->getIterator());
  }
}

}  // namespace sol::ve
