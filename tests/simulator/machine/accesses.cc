// The instructions that name a memory.

#include <algorithm>
#include <cstring>
#include <optional>

#include "tests/simulator/machine/code.h"
#include "tests/simulator/machine/memories.h"

namespace kiln::simulator {
namespace {

using enum ir::Opcode;

constexpr int kMostLanes = 64;

// A load or store of elements that are as large as T.
template <typename T>
struct Transfer {
  void operator()(Warp& warp) const {
    if (is_load && mask) std::memset(warp.At(data), 0, data.bytes());
    const int lanes = data.type.lanes;
    Mask whole = offset.type.lanes == 1 ? warp.active : 0;  // Those that move all their lanes.
    Mask any = mask ? 0 : warp.active;
    for (int lane = 0; mask && lane < mask->type.lanes; ++lane) {
      const Mask holds = warp.Where(mask->Lane(lane));
      whole &= holds;
      any |= holds;
    }
    if (whole != 0) Move(warp, whole, 0, lanes);
    for (int lane = 0; any != whole && lane < lanes; ++lane) {
      Move(warp, (mask ? warp.Where(mask->Lane(lane)) : any) & ~whole, lane, 1);
    }
  }

  void Move(Warp& warp, Mask threads, int first_lane, int lanes) const {
    const Words offsets = warp.Read(offset.Lane(first_lane));
    const int skipped = offset.type.lanes == 1 ? first_lane : 0;
    T* values = warp.At<T>(data.Lane(first_lane));
    Access access{.memory = memory,
                  .bytes = lanes * static_cast<int>(sizeof(T)),
                  .alignment = first_lane == 0 ? alignment : static_cast<int>(sizeof(T))};
    ForEachThread(threads, [&](int thread) {
      access.thread = thread;
      access.offset = static_cast<int64_t>((offsets[thread] + skipped) * sizeof(T));
      if (is_load) {
        const std::byte* from = warp.memories->Read(warp, access, use);
        for (int lane = 0; lane < lanes; ++lane) {
          std::memcpy(&values[lane * kWarpSize + thread], from + lane * sizeof(T), sizeof(T));
        }
      } else {
        std::array<T, kMostLanes> own;
        for (int lane = 0; lane < lanes; ++lane) own[lane] = values[lane * kWarpSize + thread];
        warp.memories->Write(warp, access, own.data(), use);
      }
    });
  }

  bool is_load;
  Use use;
  int memory;
  int alignment;
  Register offset;
  Register data;
  std::optional<Register> mask;
};

Action LoadOrStore(const ir::Instruction& access, Register result,
                   std::span<const Register> operands) {
  const bool is_load = access.opcode == kLoad;
  Use use = is_load ? Use::kRead : Use::kWrite;
  if (access.hint == ir::Hint::kVolatile) use = Use::kVolatile;
  const int size = SizeOf(access.type.dtype);
  return WithWord(size, [&]<typename T>(T) -> Action {
    return Transfer<T>{
        .is_load = is_load,
        .use = use,
        .memory = access.memory,
        .alignment = std::clamp(access.alignment, size, kWidestGpuAccess),
        .offset = operands[0],
        .data = is_load ? result : operands[1],
        .mask = ir::MaskOf(access) < 0 ? std::nullopt : std::optional(operands.back())};
  });
}

Action AtomicAdd(int memory, Register result, Register offset, Register value) {
  return [=](Warp& warp) {
    const int size = SizeOf(result.type.dtype);
    const Words offsets = warp.Read(offset);
    const Words terms = warp.Read(value);
    Words old{};
    ForEachThread(warp.active, [&](int thread) {
      const Access access{thread, memory, static_cast<int64_t>(offsets[thread] * size), size, size};
      std::byte* place = warp.memories->Update(warp, access, Use::kAtomic);
      std::memcpy(&old[thread], place, size);
      const uint64_t sum = old[thread] + terms[thread];
      std::memcpy(place, &sum, size);
    });
    warp.Write(result, old);
  };
}

}  // namespace

Action DecodeAccess(const ir::Instruction& access, Register result,
                    std::span<const Register> operands) {
  const int memory = access.memory;
  if (access.opcode == kAtomicAdd) return AtomicAdd(memory, result, operands[0], operands[1]);
  if (access.opcode != kAddress) return LoadOrStore(access, result, operands);
  return [=, offset = operands[0]](Warp& warp) {
    Words addresses = warp.Read(offset);
    for (uint64_t& address : addresses) address = warp.memories->AddressOf(memory, address);
    warp.Write(result, addresses);
  };
}

}  // namespace kiln::simulator
