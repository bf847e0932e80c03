// Leaves, variables and control flow.

#include <cstring>
#include <utility>

#include "kiln/codegen/cuda/assertion.h"
#include "kiln/codegen/ir/rules.h"
#include "tests/simulator/machine/code.h"
#include "tests/simulator/machine/simulator.h"

namespace kiln::simulator {
namespace {

using enum ir::Opcode;

Action Fill(Register scalar, auto value_of) {
  return [=](Warp& warp) {
    Words words;
    for (int thread = 0; thread < kWarpSize; ++thread) words[thread] = value_of(warp, thread);
    warp.Write(scalar, words);
  };
}

Action Copy(Register to, Register from) {
  return [=](Warp& warp) { std::memcpy(warp.At(to), warp.At(from), to.bytes()); };
}

Action WarpShuffle(Register result, Register value, Register source) {
  return [=](Warp& warp) {
    warp.RequireAllThreads();
    const auto* sources = warp.At<uint32_t>(source);
    WithWord(SizeOf(result.type.dtype), [&]<typename T>(T) {
      const T* from = warp.At<T>(value);
      T* to = warp.At<T>(result);
      for (int first = 0; first < result.type.lanes * kWarpSize; first += kWarpSize) {
        for (int i = 0; i < kWarpSize; ++i) to[first + i] = from[first + sources[i] % kWarpSize];
      }
    });
  };
}

void LeaveRegion(Warp& warp) {
  warp.active = warp.regions.back().resumed;
  warp.regions.pop_back();
}

class Decoder {
 public:
  explicit Decoder(const ir::Kernel& kernel) : kernel_(kernel) {}

  Code Run() && {
    for (const ir::Instruction& instruction : kernel_.code) {
      code_.values.push_back(code_.NewRegister(instruction.type));
    }
    // A leaf may be used outside the region that holds it.
    for (id_ = 0; id_ < std::ssize(kernel_.code); ++id_) {
      if (ir::IsLeaf(kernel_.code[id_].opcode)) DecodeLeaf(kernel_.code[id_]);
    }
    for (id_ = 0; id_ < std::ssize(kernel_.code); ++id_) {
      if (!ir::IsLeaf(kernel_.code[id_].opcode)) DecodeInstruction(kernel_.code[id_]);
    }
    return std::move(code_);
  }

 private:
  // A region's steps are written when it ends, since they jump to one another.
  struct OpenRegion {
    ir::Id head;
    size_t head_step;
    size_t else_step = 0;
    bool spins = false;
  };

  void Add(Action action) { code_.steps.push_back({id_, std::move(action)}); }

  void DecodeLeaf(const ir::Instruction& leaf) {
    const Register result = code_.values[id_];
    const uint64_t immediate = leaf.immediate;
    switch (leaf.opcode) {
      case kConstant:
      case kLaneIndex:
        for (int64_t lane = 0; lane < leaf.type.lanes; ++lane) {
          const uint64_t bits =
              leaf.opcode == kConstant ? immediate : ir::ConstantBits(leaf.type.dtype, lane);
          code_.prologue.push_back(Fill(result.Lane(lane), [=](Warp&, int) { return bits; }));
        }
        return;
      case kArgument:
        return code_.prologue.push_back(
            Fill(result, [=](Warp& warp, int) { return warp.arguments[immediate]; }));
      case kThread:
        return code_.prologue.push_back(
            Fill(result, [](Warp& warp, int thread) { return warp.first_thread + thread; }));
      case kBlock:
        return Add(Fill(result, [](Warp& warp, int) { return warp.block; }));
      case kTensorMap:
        return code_.prologue.push_back(Fill(result, [=](Warp&, int) { return immediate; }));
      default:
        throw Unsupported("the host's tasks");
    }
  }

  void DecodeInstruction(const ir::Instruction& instruction) {
    const Register result = code_.values[id_];
    std::vector<Register> x;
    x.reserve(instruction.operands.size());
    for (const ir::Id operand : instruction.operands) x.push_back(code_.values[operand]);
    if (ir::IsPure(instruction.opcode)) return Add(DecodeArithmetic(instruction, result, x));
    if (instruction.opcode == kLoad && instruction.hint == ir::Hint::kVolatile) {
      for (OpenRegion& region : open_) region.spins = true;
    }
    switch (instruction.opcode) {
      case kLoad:
      case kStore:
      case kAtomicAdd:
      case kAddress:
        return Add(DecodeAccess(instruction, result, x));
      case kPrefetch:
      case kFence:  // Every store is visible at once.
        return;
      case kVariable:
      case kRead:
        return Add(Copy(result, x[0]));
      case kWrite:
        return Add([to = x[0], from = x[1]](Warp& warp) { warp.Assign(to, from); });
      case kFor:
      case kLoop:
      case kIf:
        open_.push_back({id_, code_.steps.size()});
        return Add({});
      case kElse:
        open_.back().else_step = code_.steps.size();
        return Add({});
      case kEnd:
        return CloseRegion();
      case kBreakIf:
        return Add(BreakIf(x[0]));
      case kBarrier:
        return Add([](Warp& warp) {
          warp.RequireAllThreads();
          warp.state = Warp::State::kBarrier;
        });
      case kWarpShuffle:
        return Add(WarpShuffle(result, x[0], x[1]));
      case kLoadMatrices:
      case kStoreMatrices:
      case kMultiplyFragments:
      case kMultiplyTiles:
      case kAwaitTiles:
      case kAssembly:
        if (instruction.text == cuda::kAssert) return;  // No launch here gives a text to assert.
        for (Action& action : DecodePtx(kernel_, instruction, code_)) Add(std::move(action));
        return;
      default:
        throw Unsupported(Format("opcode {}", static_cast<int>(instruction.opcode)));
    }
  }

  Action BreakIf(Register condition) const {
    size_t branches = 0;
    while (kernel_.code[open_.rbegin()[branches].head].opcode == kIf) ++branches;
    return [=](Warp& warp) {
      const Mask staying = ~warp.Where(condition);
      warp.active &= staying;
      for (size_t i = 0; i < branches; ++i) warp.regions.rbegin()[i].resumed &= staying;
    };
  }

  void CloseRegion() {
    const OpenRegion region = open_.back();
    open_.pop_back();
    if (kernel_.code[region.head].opcode == kIf) {
      CloseBranch(region);
    } else {
      CloseLoop(region);
    }
  }

  void CloseBranch(const OpenRegion& region) {
    const size_t end = code_.steps.size();
    const size_t end_of_arm = region.else_step != 0 ? region.else_step : end;
    const Register condition = code_.values[kernel_.code[region.head].operands[0]];
    code_.steps[region.head_step].action = [=](Warp& warp) {
      const Mask taken = warp.Where(condition);
      warp.regions.push_back({warp.active, warp.active & ~taken, end_of_arm});
      warp.active = taken;
    };
    if (region.else_step != 0) {
      code_.steps[region.else_step].action = [=](Warp& warp) {
        warp.active = warp.regions.back().otherwise;
        warp.regions.back().end_of_part = end;
      };
    }
    Add(LeaveRegion);
  }

  void CloseLoop(const OpenRegion& region) {
    const ir::Instruction& loop = kernel_.code[region.head];
    Action start = [](Warp&) {};
    Action advance = start;
    if (loop.opcode == kFor) {
      const auto operand = [&](int i) { return code_.values[loop.operands[i]]; };
      const Register counter = code_.values[region.head];
      const Register next = code_.NewRegister(loop.type);
      const Register holds = code_.NewRegister({kBool});
      const Action test = DecodeArithmetic({kLt}, holds, std::array{next, operand(1)});
      const auto count_from = [&](const Action& find_next) {
        return [=, take = Copy(counter, next)](Warp& warp) {
          find_next(warp);
          test(warp);
          take(warp);
          warp.active = warp.Where(holds);
        };
      };
      start = count_from(Copy(next, operand(0)));
      advance = count_from(DecodeArithmetic({kAdd}, next, std::array{counter, operand(2)}));
    }
    code_.steps[region.head_step].action = [start, end = code_.steps.size()](Warp& warp) {
      warp.regions.push_back({warp.active, 0, end});
      start(warp);
    };
    const bool spins = region.spins && loop.opcode == kLoop;
    Add([advance, spins, body = region.head_step + 1](Warp& warp) {
      advance(warp);
      if (warp.active == 0) return LeaveRegion(warp);
      warp.next_step = body;
      if (spins) warp.state = Warp::State::kSpin;
    });
  }

  const ir::Kernel& kernel_;
  Code code_;
  ir::Id id_ = 0;
  std::vector<OpenRegion> open_;
};

}  // namespace

Code Decode(const ir::Kernel& kernel) { return Decoder(kernel).Run(); }

}  // namespace kiln::simulator
