#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kiln/base/machine.h"
#include "kiln/codegen/ir/ir.h"

namespace kiln::simulator {

// A bit for each thread of a warp. Here a "lane" is always part of a vector, as in the kernel IR.
using Mask = uint32_t;
// A scalar of each thread, extended to 64 bits by its signedness.
using Words = std::array<uint64_t, kWarpSize>;

// Fills what nothing has written. It is NaN in every float dtype, and an index out of any range.
inline constexpr int kPoison = 0xff;

void ForEachThread(Mask mask, auto visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

// Where a warp keeps a value: lane after lane, each as an array over the threads.
struct Register {
  size_t offset = 0;
  ir::Type type;

  size_t lane_bytes() const { return size_t{kWarpSize} * SizeOf(type.dtype); }
  size_t bytes() const { return type.lanes * lane_bytes(); }
  // A scalar stands for any lane.
  Register Lane(int lane) const {
    return {offset + (type.lanes > 1 ? lane : 0) * lane_bytes(), {type.dtype}};
  }
};

// A broken rule, before the kernel, block and instruction are added to its message.
struct Offence {
  int thread;  // Of the warp.
  std::string what;
};

// A TensorMap of three axes, at one launch.
struct MappedTensor {
  int memory;
  int64_t element_bytes;
  int64_t box_rows;
  std::array<int64_t, 3> shape;
  std::array<int64_t, 2> strides;  // In bytes.
};

class Memories;

// 32 threads, which take each step together.
struct Warp {
  enum class State : uint8_t {
    kRunning,
    kDone,
    // A step asks for these, and the grid sees to them.
    kSpin,  // It waits for another warp's store or arrival.
    kWarpSync,
    kBarrier,
    kClusterArrive,
    kClusterArriveRelaxed,
    kClusterWait,
  };

  // A branch or a loop that the warp is in.
  struct Region {
    Mask resumed;        // The threads that go on after it.
    Mask otherwise;      // Those that take a branch's second arm.
    size_t end_of_part;  // The step to go to once no thread is active.
  };

  // A cp.async that has been issued, and not yet waited for.
  struct Copy {
    int thread;
    int memory;
    int64_t offset;
    std::array<std::byte, kWidestGpuAccess> bytes;
  };

  // Work that is put off until it is waited for.
  using Groups = std::deque<std::vector<std::function<void(Warp&)>>>;

  template <typename T = std::byte>
  T* At(Register value) const {
    return reinterpret_cast<T*>(registers + value.offset);
  }
  Words Read(Register scalar) const;
  // These two change only the active threads.
  void Write(Register scalar, const Words& words) const;
  void Assign(Register to, Register from) const;
  // The active threads for which the predicate holds.
  Mask Where(Register predicate) const;
  void RequireAllThreads() const;
  // Does all the committed groups but the last `pending`.
  void Finish(Groups& groups, size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front()) {
      for (const auto& work : groups.front()) work(*this);
    }
  }
  // Lets the other warps run, and then takes the last steps again.
  void Retry(size_t steps) {
    next_step -= steps;
    state = State::kSpin;
  }

  std::byte* registers = nullptr;
  Memories* memories = nullptr;
  std::span<const uint64_t> arguments;
  std::span<const MappedTensor> tensors;
  int index = 0;         // In its cluster.
  int rank = 0;          // Of its block, in the cluster.
  int first_thread = 0;  // In its block.
  int block = 0;
  Mask threads = 0;  // A block's last warp may have fewer than 32.

  State state = State::kRunning;
  Mask active = 0;
  size_t next_step = 0;
  bool has_met_cluster = false;  // Until then, its other blocks may not have started.
  std::vector<Region> regions;
  std::deque<std::vector<Copy>> copy_groups;  // The last is not yet committed.
  Groups product_groups;                      // Of wgmma, likewise.
  Groups store_groups;                // Of the copy engine. One thread of a warp starts them all.
  std::vector<size_t> product_steps;  // Each wgmma so far. A warp group must agree on them.
  uint32_t arrival_phase = 0;         // Of the named barrier that it arrived at last.
};

// Calls `visit` with a zero of the unsigned type that has so many bytes.
decltype(auto) WithWord(int bytes, auto visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  return visit(uint64_t{});
}

}  // namespace kiln::simulator
