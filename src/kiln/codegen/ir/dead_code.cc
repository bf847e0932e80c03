#include <utility>
#include <vector>

#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

using enum Opcode;

constexpr Id kNone = -1;

bool IsObservable(const Kernel& kernel, const Instruction& instruction) {
  switch (instruction.opcode) {
    case kStore: {
      const Space space = kernel.memories[instruction.memory].space;
      return space == Space::kGlobal || space == Space::kThreadScratch;
    }
    case kLoad:
      return instruction.hint == Hint::kVolatile;
    case kPrefetch:
    case kAtomicAdd:
    case kBarrier:
    case kFence:
      return true;
    default:
      return UpdatesVariables(instruction.opcode);
  }
}

// What each instruction keeps alive besides its operands. Nodes after the instructions stand for
// the contents of the memories.
std::vector<std::vector<Id>> HiddenDependences(const Kernel& kernel) {
  const Id count = static_cast<Id>(kernel.code.size());
  std::vector<std::vector<Id>> needs(count + kernel.memories.size());
  std::vector<Id> regions;  // What opens each enclosing region; for an else, the kElse.
  std::vector<Id> openers;  // Likewise, but the kIf.
  std::vector<Id> loops;
  for (Id id = 0; id < count; ++id) {
    const Instruction& instruction = kernel.code[id];
    const Opcode opcode = instruction.opcode;
    if (IsLeaf(opcode)) continue;
    if (opcode == kEnd) {
      needs[openers.back()].push_back(id);
      if (!loops.empty() && loops.back() == openers.back()) loops.pop_back();
      regions.pop_back();
      openers.pop_back();
      continue;
    }
    if (!regions.empty()) needs[id].push_back(regions.back());
    if (opcode == kElse) regions.back() = id;
    if (opcode == kFor || opcode == kLoop) loops.push_back(id);
    if (opcode == kFor || opcode == kLoop || opcode == kIf) {
      regions.push_back(id);
      openers.push_back(id);
    }
    if (opcode == kBreakIf) needs[loops.back()].push_back(id);
    if (opcode == kWrite) needs[instruction.operands[0]].push_back(id);
    if (opcode == kStore) {
      needs[count + instruction.memory].push_back(id);
    } else if (instruction.memory >= 0) {
      needs[id].push_back(count + instruction.memory);
    }
  }
  return needs;
}

std::vector<bool> FindLive(const Kernel& kernel) {
  const std::vector<std::vector<Id>> needs = HiddenDependences(kernel);
  std::vector<bool> live(needs.size());
  std::vector<Id> pending;
  const auto keep = [&](Id id) {
    if (!live[id]) pending.push_back(id);
    live[id] = true;
  };
  for (Id id = 0; id < std::ssize(kernel.code); ++id) {
    if (IsObservable(kernel, kernel.code[id])) keep(id);
  }
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    for (const Id needed : needs[id]) keep(needed);
    if (id >= std::ssize(kernel.code)) continue;
    for (const Id operand : kernel.code[id].operands) keep(operand);
  }
  return live;
}

}  // namespace

void RemoveDeadCode(Kernel& kernel) {
  const std::vector<bool> live = FindLive(kernel);
  std::vector<Id> renamed(kernel.code.size(), kNone);
  std::vector<Instruction> kept;
  for (const bool leaves : {true, false}) {
    for (Id id = 0; id < std::ssize(kernel.code); ++id) {
      Instruction& instruction = kernel.code[id];
      if (!live[id] || IsLeaf(instruction.opcode) != leaves) continue;
      for (Id& operand : instruction.operands) operand = renamed[operand];
      renamed[id] = static_cast<Id>(kept.size());
      kept.push_back(std::move(instruction));
    }
  }
  kernel.code = std::move(kept);
}

}  // namespace kiln::ir
