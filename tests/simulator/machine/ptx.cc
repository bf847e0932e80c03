// The PTX of a kAssembly or a matrix instruction, statement by statement.

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "kiln/codegen/cuda/matrices.h"
#include "kiln/codegen/ir/rules.h"
#include "tests/simulator/machine/code.h"
#include "tests/simulator/machine/pipeline.h"
#include "tests/simulator/machine/simulator.h"
#include "tests/simulator/machine/tensor_cores.h"

namespace kiln::simulator {
namespace {

// What %nsmid reads. With so few, a block that stays takes several tasks even of a small product.
constexpr int kMultiprocessors = 5;

using Tokens = std::vector<std::string>;

Tokens Split(std::string_view text, std::string_view separators) {
  Tokens tokens;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != std::string_view::npos;) {
    tokens.emplace_back(text.substr(at, text.find_first_of(separators, at) - at));
    at += tokens.back().size();
  }
  return tokens;
}

// The memory that a value points into, or -1.
int MemoryBehind(const ir::Kernel& kernel, ir::Id id) {
  const ir::Instruction& instruction = kernel.code[id];
  if (instruction.opcode == ir::Opcode::kAddress) return instruction.memory;
  if (instruction.opcode != ir::Opcode::kAdd) return -1;
  return std::max(MemoryBehind(kernel, instruction.operands[0]),
                  MemoryBehind(kernel, instruction.operands[1]));
}

Action Request(Warp::State state) {
  return [=](Warp& warp) {
    warp.RequireAllThreads();
    warp.state = state;
  };
}

Action Ballot(Register result, Register predicate) {
  return [=](Warp& warp) {
    warp.RequireAllThreads();
    Words words;
    words.fill(warp.Where(predicate));
    warp.Write(result, words);
  };
}

Action Elect(Register result) {
  return [=](Warp& warp) {
    warp.RequireAllThreads();
    warp.Write(result, {1});
  };
}

Action JoinWords(Register result, Register low, Register high) {
  return [=](Warp& warp) {
    Words words = warp.Read(low);
    const Words highs = warp.Read(high);
    for (int i = 0; i < kWarpSize; ++i) words[i] |= highs[i] << 32;
    warp.Write(result, words);
  };
}

using Function = uint32_t (*)(uint32_t a, uint32_t b, uint32_t c, uint32_t d);

uint32_t LookUpBits(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; ++row) {
    if ((table >> row & 1) == 0) continue;
    result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

// Null for an instruction that is not plain arithmetic on words.
Function FunctionOf(const std::string& name) {
  using U = uint32_t;
  static const std::map<std::string, Function> kFunctions{
      {"add.u32", [](U a, U b, U, U) { return a + b; }},
      {"mov.u32", [](U a, U, U, U) { return a; }},
      {"selp.b32", [](U a, U b, U c, U) { return c != 0 ? a : b; }},
      {"and.b32", [](U a, U b, U, U) { return a & b; }},
      {"not.b32", [](U a, U, U, U) { return ~a; }},
      {"lop3.b32", LookUpBits},
      {"shl.b32", [](U a, U b, U, U) { return b < 32 ? a << b : 0; }},
      {"shr.s32", [](U a, U b, U, U) -> U { return static_cast<int32_t>(a) >> std::min(b, 31U); }},
      {"setp.ne.b32", [](U a, U b, U, U) -> U { return a != b; }},
      {"setp.ne.u32", [](U a, U b, U, U) -> U { return a != b; }},
      {"setp.lt.s32",
       [](U a, U b, U, U) -> U { return static_cast<int32_t>(a) < static_cast<int32_t>(b); }},
  };
  const auto found = kFunctions.find(name);
  return found == kFunctions.end() ? nullptr : found->second;
}

Action Compute(Function function, std::vector<Register> registers) {
  return [function, registers = std::move(registers)](Warp& warp) {
    std::array<Words, 4> x{};
    for (size_t i = 1; i < registers.size(); ++i) x[i - 1] = warp.Read(registers[i]);
    for (int i = 0; i < kWarpSize; ++i) x[0][i] = function(x[0][i], x[1][i], x[2][i], x[3][i]);
    warp.Write(registers[0], x[0]);
  };
}

// red.SPACE.VERB.TYPE, on integers.
Action Reduce(const std::string& verb, const std::string& type, const Operand& address,
              Register value) {
  using U = uint64_t;
  static const std::map<std::string, U (*)(U, U)> kVerbs{
      {"add", [](U a, U b) { return a + b; }},
      {"and", [](U a, U b) { return a & b; }},
      {"or", [](U a, U b) { return a | b; }},
      {"min", [](U a, U b) { return std::min(a, b); }},
      {"max", [](U a, U b) { return std::max(a, b); }},
  };
  if (!kVerbs.contains(verb) || type[0] == 'f') throw Unsupported(Format("red.{}.{}", verb, type));
  const DType word = type.ends_with("64") ? kU64 : kU32;
  // With their sign bits flipped, signed numbers compare as unsigned ones.
  const U flip = type[0] == 's' && verb != "add" ? U{1} << (BitsOf(word) - 1) : 0;
  const Use use = verb == "add" ? Use::kAtomic : Use::kRaise;
  return [=, combine = kVerbs.at(verb)](Warp& warp) {
    const Words values = warp.Read(value);
    ForEachAccess(warp, address, SizeOf(word), [&](const Access& access) {
      std::byte* place = warp.memories->Update(warp, access, use);
      U bits = 0;
      std::memcpy(&bits, place, access.bytes);
      bits = combine(bits ^ flip, (values[access.thread] & ir::AllOnes(word)) ^ flip) ^ flip;
      std::memcpy(place, &bits, access.bytes);
    });
  };
}

Action StoreInCluster(int bytes, const Operand& address, Register value) {
  return [=](Warp& warp) {
    const Words values = warp.Read(value);
    ForEachAccess(warp, address, bytes, [&](const Access& access) {
      if (!warp.has_met_cluster) {
        throw Offence{access.thread, "writes to a block that may not have started"};
      }
      warp.memories->Write(warp, access, &values[access.thread]);
    });
  };
}

// The copy may land at any time before the wait, so until then its destination is poisoned.
Action StartCopy(const Operand& to, const Operand& from, Register source_bytes) {
  return [=](Warp& warp) {
    std::array<Warp::Copy, kWarpSize> copies{};
    const Words sizes = warp.Read(source_bytes);
    ForEachAccess(warp, from, kWidestGpuAccess, [&](Access access) {
      const int thread = access.thread;
      if (sizes[thread] > kWidestGpuAccess) throw Offence{thread, "copies more than 16 bytes"};
      access.bytes = static_cast<int>(sizes[thread]);
      if (access.bytes == 0) return;
      std::memcpy(copies[thread].bytes.data(), warp.memories->Read(warp, access), access.bytes);
    });
    std::array<std::byte, kWidestGpuAccess> poison;
    poison.fill(std::byte{kPoison});
    ForEachAccess(warp, to, kWidestGpuAccess, [&](const Access& access) {
      warp.memories->Write(warp, access, poison.data());
      warp.copy_groups.back().push_back(
          {access.thread, access.memory, access.offset, copies[access.thread].bytes});
    });
  };
}

void CommitCopies(Warp& warp) {
  warp.RequireAllThreads();
  warp.copy_groups.emplace_back();
}

void AwaitCopies(Warp& warp, size_t pending_groups) {
  warp.RequireAllThreads();
  for (; warp.copy_groups.size() > pending_groups + 1; warp.copy_groups.pop_front()) {
    for (const auto& [thread, memory, offset, bytes] : warp.copy_groups.front()) {
      warp.memories->Write(warp, {thread, memory, offset, kWidestGpuAccess, 1}, bytes.data());
    }
  }
}

void AwaitAllCopies(Warp& warp) {
  CommitCopies(warp);
  AwaitCopies(warp, 0);
}

// ldmatrix: each thread names a row of an 8 by 8 matrix, and gets two elements of each matrix.
Action LoadMatrices(std::vector<Register> results, const Operand& address, bool transposes) {
  return [=, results = std::move(results)](Warp& warp) {
    warp.RequireAllThreads();
    std::array<std::array<uint16_t, 8>, kWarpSize> rows;
    ForEachAccess(warp, address, sizeof(rows[0]), [&](const Access& access) {
      std::memcpy(&rows[access.thread], warp.memories->Read(warp, access), access.bytes);
    });
    for (size_t matrix = 0; matrix < results.size(); ++matrix) {
      const auto at = [&](int i, int j) -> uint32_t {
        return transposes ? rows[8 * matrix + j][i] : rows[8 * matrix + i][j];
      };
      auto* words = warp.At<uint32_t>(results[matrix]);
      for (int t = 0; t < kWarpSize; ++t) {
        words[t] = at(t / 4, t % 4 * 2) | at(t / 4, t % 4 * 2 + 1) << 16;
      }
    }
  };
}

// stmatrix, its inverse.
Action StoreMatrices(const Operand& address, std::vector<Register> sources) {
  return [=, sources = std::move(sources)](Warp& warp) {
    warp.RequireAllThreads();
    std::array<std::array<uint32_t, 4>, kWarpSize> rows;
    for (size_t matrix = 0; matrix < sources.size(); ++matrix) {
      const Words words = warp.Read(sources[matrix]);
      for (int t = 0; t < kWarpSize; ++t) rows[8 * matrix + t / 4][t % 4] = words[t];
    }
    ForEachAccess(warp, address, sizeof(rows[0]), [&](const Access& access) {
      warp.memories->Write(warp, access, &rows[access.thread]);
    });
  };
}

Action Guarded(Action action, Register predicate, bool is_negated) {
  return [=, action = std::move(action)](Warp& warp) {
    const Mask active = warp.active;
    warp.active = is_negated ? active & ~warp.Where(predicate) : warp.Where(predicate);
    if (warp.active != 0) action(warp);
    warp.active = active;
  };
}

class PtxDecoder {
 public:
  PtxDecoder(const ir::Kernel& kernel, const ir::Instruction& assembly, Code& code)
      : kernel_(kernel), code_(code) {
    operands_["%%nsmid"] = Named(std::to_string(kMultiprocessors));
    int count = 0;
    for (const ir::Id id : assembly.operands) {
      for (int lane = 0; lane < code.values[id].type.lanes; ++lane) {
        operands_[Format("%{}", count++)] = {code.values[id].Lane(lane), MemoryBehind(kernel, id)};
      }
    }
  }

  std::vector<Action> Run(std::string_view text) && {
    for (const std::string& statement : Split(text, ";")) {
      if (Action action = Decode(statement)) actions_.push_back(std::move(action));
    }
    return std::move(actions_);
  }

 private:
  // Null if the statement does nothing when it runs.
  Action Decode(std::string_view statement) {
    tokens_ = Split(statement, " \n\t,{}[]|");
    if (tokens_.empty()) return nullptr;
    if (tokens_[0].ends_with(':')) {
      labels_[tokens_[0]] = actions_.size();
      tokens_.erase(tokens_.begin());
    }
    if (!tokens_[0].starts_with('@')) return DecodeUnguarded();
    const bool is_negated = tokens_[0].starts_with("@!");
    const Register predicate = Named(tokens_[0].substr(is_negated ? 2 : 1)).value;
    tokens_.erase(tokens_.begin());
    Action action = DecodeUnguarded();
    return action ? Guarded(std::move(action), predicate, is_negated) : nullptr;
  }

  [[noreturn]] void Lack() const { throw Unsupported("this form of " + tokens_[0]); }

  Operand Named(const std::string& token) {
    if (const auto found = operands_.find(token); found != operands_.end()) return found->second;
    char* end = nullptr;
    Words words;
    words.fill(std::strtoll(token.c_str(), &end, 0));
    if (*end != 0) Lack();
    const Register constant = code_.NewRegister({kU64});
    code_.prologue.emplace_back([=](Warp& warp) { warp.Write(constant, words); });
    return {constant};
  }

  // Operands count from 1.
  Register Value(size_t i) { return Named(tokens_.at(i)).value; }
  Operand Address(size_t i) {
    Operand address = Named(tokens_.at(i));
    if (address.memory < 0) Lack();
    return address;
  }
  std::vector<Register> Values(size_t end) {
    std::vector<Register> values;
    for (size_t i = 1; i < end; ++i) values.push_back(Value(i));
    return values;
  }
  void RequireWholeWarp() const {
    if (tokens_.back() != "-1" && tokens_.back() != "0xffffffff") Lack();
  }

  Action DecodeUnguarded() {
    using enum Warp::State;
    const std::string& name = tokens_[0];
    const Tokens parts = Split(name, ".");
    if (name == ".reg") {
      for (size_t i = 2; i < tokens_.size(); ++i) {
        const DType word = tokens_[1].ends_with("64") ? kU64 : kU32;
        operands_[tokens_[i]] = {code_.NewRegister({tokens_[1] == ".pred" ? kBool : word})};
      }
      return nullptr;
    }
    if (const Function function = FunctionOf(name)) {
      return Compute(function, Values(tokens_.size()));
    }
    if (name == "vote.sync.ballot.b32") {
      RequireWholeWarp();
      return Ballot(Value(1), Value(2));
    }
    if (name == "bar.warp.sync") {
      RequireWholeWarp();
      return Request(kWarpSync);
    }
    if (parts[0] == "red" && parts.size() == 4) {
      return Reduce(parts[2], parts[3], Address(1), Value(2));
    }

    if (name.starts_with("barrier.cluster.arrive.relaxed")) return Request(kClusterArriveRelaxed);
    if (name.starts_with("barrier.cluster.arrive")) return Request(kClusterArrive);
    if (name.starts_with("barrier.cluster.wait")) return Request(kClusterWait);
    if (name == "mapa.shared::cluster.u32") {
      operands_[tokens_[1]] = {Value(2), Address(2).memory, Value(3)};
      return nullptr;
    }
    if (name.starts_with("st.shared::cluster.b")) {
      return StoreInCluster(std::stoi(parts[2].substr(1)) / 8, Address(1), Value(2));
    }

    if (name == "cp.async.cg.shared.global") return StartCopy(Address(1), Address(2), Value(4));
    if (name == "cp.async.commit_group") return CommitCopies;
    if (name == "cp.async.wait_group") {
      return [pending = std::stoul(tokens_.at(1))](Warp& warp) { AwaitCopies(warp, pending); };
    }
    if (name == "cp.async.wait_all") return AwaitAllCopies;
    if (name.starts_with("ldmatrix.sync.aligned.m8n8.x4")) {
      return LoadMatrices(Values(5), Address(5), std::ranges::count(parts, "trans") > 0);
    }
    if (name.starts_with("mma.sync.aligned.")) {
      return MultiplyFragments(parts, Values(tokens_.size()));
    }
    return DecodeHopper(name, parts);
  }

  Action DecodeHopper(const std::string& name, const Tokens& parts) {
    // Every store is visible at once, and registers are not counted.
    if (parts[0] == "fence" || parts[0] == "setmaxnreg" || name.starts_with("wgmma.fence")) {
      return nullptr;
    }
    if (name == "elect.sync") {
      RequireWholeWarp();
      return Elect(Value(2));
    }
    if (name == "mov.b64" && tokens_.size() == 4) return JoinWords(Value(1), Value(2), Value(3));
    if (name == "bra" && labels_.contains(tokens_[1] + ":")) {  // Only a wait jumps back.
      const size_t steps = actions_.size() + 1 - labels_[tokens_[1] + ":"];
      return [=](Warp& warp) { warp.Retry(steps); };
    }

    if (name == "bar.arrive") return ArriveAtNamedBarrier(Value(1), std::stoi(tokens_.at(2)));
    if (name == "bar.sync") {
      actions_.push_back(ArriveAtNamedBarrier(Value(1), std::stoi(tokens_.at(2))));
      return AwaitNamedBarrier(Value(1));
    }
    if (name.starts_with("mbarrier.init")) return InitializeBarrier(Address(1), Value(2));
    if (name.starts_with("mbarrier.arrive")) {
      return ArriveAtBarrier(Address(2), parts[2] == "expect_tx" ? Value(3) : Named("0").value);
    }
    if (name.starts_with("st.async")) return SendWord(Address(1), Value(2), Address(3));
    if (name.starts_with("mbarrier.try_wait.parity")) {
      return TestBarrier(Value(1), Address(2), Value(3));
    }
    if (name.starts_with("cp.async.bulk.tensor.3d.shared::cluster.global")) {
      BoxCopy copy{{Address(1), Value(2), {Value(3), Value(4), Value(5)}}, Address(6)};
      if (name.ends_with("multicast::cluster")) copy.ranks = Value(7);
      return CopyBox(copy);
    }

    if (name.starts_with("cp.async.bulk.tensor.3d.global.shared::cta")) {
      return StartBoxStore({Address(5), Value(1), {Value(2), Value(3), Value(4)}});
    }
    if (name == "cp.async.bulk.commit_group") return CommitBoxStores;
    if (name.starts_with("cp.async.bulk.wait_group"))
      return AwaitBoxStores(std::stoul(tokens_.at(1)));
    if (name.starts_with("cp.async.mbarrier.arrive.noinc")) {
      // The copies land here, and a reader that has not waited for the barrier races with them.
      actions_.emplace_back(AwaitAllCopies);
      return ArriveAtBarrier(Address(1), Named("0").value);
    }
    if (name == "stmatrix.sync.aligned.m8n8.x4.shared.b16") {
      return StoreMatrices(Address(1), {Value(2), Value(3), Value(4), Value(5)});
    }

    if (name.starts_with("wgmma.mma_async")) {
      return StartGroupProduct(kernel_, parts, Values(tokens_.size()));
    }
    if (name.starts_with("wgmma.commit_group")) return CommitGroupProducts;
    if (name.starts_with("wgmma.wait_group")) return AwaitGroupProducts(std::stoul(tokens_.at(1)));
    throw Unsupported(name);
  }

  const ir::Kernel& kernel_;
  Code& code_;
  std::vector<Action> actions_;
  std::map<std::string, size_t> labels_;
  std::map<std::string, Operand> operands_;
  Tokens tokens_;  // Of the current statement.
};

}  // namespace

std::vector<Action> DecodePtx(const ir::Kernel& kernel, const ir::Instruction& assembly,
                              Code& code) {
  return PtxDecoder(kernel, assembly, code).Run(cuda::PtxOf(assembly));
}

}  // namespace kiln::simulator
