#include "kiln/codegen/cuda/resources.h"

#include <algorithm>
#include <array>

#include "kiln/base/format.h"
#include "kiln/base/rounding.h"
#include "kiln/codegen/ir/rules.h"

namespace kiln::cuda {
namespace {

using enum ir::Opcode;

constexpr int64_t kMostParameterBytes = 32764;
constexpr int64_t kMostLocalBytes = 512 << 10;
constexpr int64_t kTensorMapBytes = 128;
constexpr int64_t kTensorMapAlignment = 64;

// One side of a kIf.
struct Arm {
  ir::Id branch;
  bool is_else = false;
  bool operator==(const Arm&) const = default;
};
using Path = std::vector<Arm>;  // Outermost first.

// Which values are the same for a whole block, for as long as it runs.
std::vector<bool> FindUniform(const ir::Kernel& kernel) {
  std::vector<bool> uniform(kernel.code.size());
  for (size_t id = 0; id < uniform.size(); ++id) {
    const ir::Instruction& instruction = kernel.code[id];
    const ir::Opcode opcode = instruction.opcode;
    if (ir::IsLeaf(opcode)) {
      // A cluster's blocks reach into each other's shared memory, so they count as one.
      uniform[id] = opcode != kThread && (opcode != kBlock || kernel.block.cluster == 1);
    } else if (ir::IsPure(opcode) || opcode == kIf) {
      uniform[id] = std::ranges::all_of(instruction.operands, [&](ir::Id x) { return uniform[x]; });
    }
  }
  return uniform;
}

// For each memory that is used, the arms of uniform branches that hold all its uses.
std::vector<std::optional<Path>> FindPaths(const ir::Kernel& kernel) {
  const std::vector<bool> uniform = FindUniform(kernel);
  std::vector<std::optional<Path>> paths(kernel.memories.size());
  std::vector<ir::Id> regions;
  Path here;
  for (ir::Id id = 0; id < std::ssize(kernel.code); ++id) {
    const ir::Instruction& instruction = kernel.code[id];
    const ir::Opcode opcode = instruction.opcode;
    if (opcode == kIf || opcode == kFor || opcode == kLoop) {
      regions.push_back(id);
      if (uniform[id]) here.push_back({id});
    } else if (opcode == kElse) {
      if (uniform[regions.back()]) here.back().is_else = true;
    } else if (opcode == kEnd) {
      if (uniform[regions.back()]) here.pop_back();
      regions.pop_back();
    } else if (instruction.memory >= 0) {
      std::optional<Path>& path = paths[instruction.memory];
      if (!path) path = here;
      path->erase(std::ranges::mismatch(*path, here).in1, path->end());
    }
  }
  return paths;
}

bool AreExclusive(const Path& a, const Path& b) {
  const auto [x, y] = std::ranges::mismatch(a, b);
  return x != a.end() && y != b.end() && x->branch == y->branch;
}

int64_t BytesOf(const ir::Memory& memory) {
  return std::max<int64_t>(memory.size * SizeOf(memory.dtype), 1);
}

int64_t ParameterBytes(const ir::Kernel& kernel) {
  const int64_t words = int64_t{kernel.argument_count} * kernel.argument_sets * SizeOf(kU64);
  const int64_t maps = TensorMapCount(kernel);
  return maps == 0 ? words : RoundUp(words, kTensorMapAlignment) + maps * kTensorMapBytes;
}

int64_t LocalBytes(const ir::Kernel& kernel) {
  int64_t bytes = 0;
  for (const ir::Memory& memory : kernel.memories) {
    if (memory.space == ir::Space::kLocal) bytes += BytesOf(memory);
  }
  return bytes;
}

}  // namespace

SharedLayout LayOutSharedMemory(const ir::Kernel& kernel) {
  const std::vector<std::optional<Path>> paths = FindPaths(kernel);
  SharedLayout layout{.offsets = std::vector<int64_t>(paths.size())};
  struct Placed {
    const Path& path;
    int64_t end;
  };
  std::vector<Placed> placed;
  for (size_t i = 0; i < paths.size(); ++i) {
    const ir::Memory& memory = kernel.memories[i];
    const std::optional<Path>& path = paths[i];
    if (memory.space != ir::Space::kShared || !path) continue;
    int64_t start = 0;
    for (const Placed& other : placed) {
      if (!AreExclusive(*path, other.path)) start = std::max(start, other.end);
    }
    layout.offsets[i] = RoundUp(start, std::max(memory.alignment, SizeOf(memory.dtype)));
    placed.push_back({*path, layout.offsets[i] + BytesOf(memory)});
    layout.bytes = std::max(layout.bytes, placed.back().end);
    layout.alignment = std::max(layout.alignment, memory.alignment);
  }
  return layout;
}

int64_t TensorMapCount(const ir::Kernel& kernel) {
  int64_t count = 0;
  for (const ir::Instruction& leaf : kernel.code) {
    if (leaf.opcode == kTensorMap) count = std::max<int64_t>(count, leaf.immediate + 1);
  }
  return count;
}

std::optional<std::string> ExceededLimit(const ir::Kernel& kernel, const Target& target) {
  struct Need {
    const char* what;
    int64_t amount;
    int64_t limit;
  };
  const Gpu& limits = target.gpu();
  const auto needs = std::to_array<Need>({
      {"bytes of shared memory", LayOutSharedMemory(kernel).bytes, limits.shared_bytes_per_block},
      {"threads in a block", kernel.block.threads, kMostBlockThreads},
      {"blocks in a cluster", kernel.block.cluster, limits.has_clusters ? kLargestCluster : 1},
      {"bytes of parameters", ParameterBytes(kernel), kMostParameterBytes},
      {"bytes of local memory", LocalBytes(kernel), kMostLocalBytes},
  });
  for (const auto& [what, amount, limit] : needs) {
    if (amount > limit) return Format("needs {} {}, and the limit is {}", amount, what, limit);
  }
  return std::nullopt;
}

}  // namespace kiln::cuda
