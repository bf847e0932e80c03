#include "tests/simulator/machine/pipeline.h"

#include <cstring>
#include <vector>

namespace kiln::simulator {
namespace {

constexpr int kBarrierBytes = sizeof(uint64_t);

PhasedBarrier& BarrierIn(const Warp& warp, const Access& access, const std::byte* word) {
  uint64_t number = 0;
  std::memcpy(&number, word, sizeof(number));
  std::deque<PhasedBarrier>& barriers = warp.memories->barriers().in_memory;
  if (number - 1 >= barriers.size()) {
    throw Offence{access.thread, "uses a barrier that was overwritten, or never initialized"};
  }
  return barriers[number - 1];
}

PhasedBarrier& BarrierToChange(const Warp& warp, const Access& access) {
  return BarrierIn(warp, access, warp.memories->Update(warp, access, Use::kVolatile));
}

std::pair<int, uint64_t> KeyOf(const Warp& warp, Register number) {
  warp.RequireAllThreads();
  return {warp.rank, warp.Read(number)[0]};
}

// What lies outside the tensor is 0.
std::vector<std::byte> ReadBox(const Warp& warp, int thread, const BoxCopy& copy) {
  const MappedTensor& tensor = warp.tensors[warp.Read(copy.map)[thread]];
  const auto [column, first_row, matrix] = [&] {
    std::array<int64_t, 3> corner{};
    for (int i = 0; i < 3; ++i) corner[i] = static_cast<int64_t>(warp.Read(copy.corner[i])[thread]);
    return corner;
  }();
  if (column < 0) throw Offence{thread, "copies from a negative column"};
  const int bytes =
      std::clamp<int64_t>((tensor.shape[0] - column) * tensor.element_bytes, 0, kSwizzledRowBytes);
  std::vector<std::byte> box(tensor.box_rows * kSwizzledRowBytes);
  if (bytes == 0 || matrix < 0 || matrix >= tensor.shape[2]) return box;
  const int64_t end_row = std::min(first_row + tensor.box_rows, tensor.shape[1]);
  for (int64_t row = std::max<int64_t>(first_row, 0); row < end_row; ++row) {
    const int64_t offset =
        column * tensor.element_bytes + row * tensor.strides[0] + matrix * tensor.strides[1];
    std::memcpy(&box[(row - first_row) * kSwizzledRowBytes],
                warp.memories->Read(warp, {thread, tensor.memory, offset, bytes, kWidestGpuAccess}),
                bytes);
  }
  return box;
}

void WriteBox(const Warp& warp, std::span<const std::byte> box, Access to) {
  const auto start = static_cast<int64_t>(warp.memories->AddressOf(to.memory));
  const int64_t first = start + to.offset;
  if (first % kSwizzledRowBytes != 0) throw Offence{to.thread, "copies into the middle of a row"};
  for (int64_t byte = 0; byte < std::ssize(box); byte += to.bytes) {
    to.offset = Swizzled(first + byte) - start;
    warp.memories->Write(warp, to, &box[byte]);
  }
}

}  // namespace

Action InitializeBarrier(const Operand& barrier, Register arrivals) {
  return [=](Warp& warp) {
    std::deque<PhasedBarrier>& barriers = warp.memories->barriers().in_memory;
    ForEachAccess(warp, barrier, kBarrierBytes, [&](const Access& access) {
      barriers.emplace_back(warp.Read(arrivals)[access.thread]);
      const uint64_t number = barriers.size();
      warp.memories->Write(warp, access, &number);
    });
  };
}

Action ArriveAtBarrier(const Operand& barrier, Register announced_bytes) {
  return [=](Warp& warp) {
    ForEachAccess(warp, barrier, kBarrierBytes, [&](const Access& access) {
      const auto bytes = static_cast<int64_t>(warp.Read(announced_bytes)[access.thread]);
      BarrierToChange(warp, access).Arrive(warp.memories->races(), warp.index, bytes);
    });
  };
}

Action TestBarrier(Register has_passed, const Operand& barrier, Register parity) {
  return [=](Warp& warp) {
    Words words = warp.Read(parity);
    ForEachAccess(warp, barrier, kBarrierBytes, [&](const Access& access) {
      const PhasedBarrier& found = BarrierIn(warp, access, warp.memories->Read(warp, access));
      words[access.thread] = (found.phase() ^ words[access.thread]) & 1;
      if (words[access.thread] != 0) found.Pass(warp.memories->races(), warp.index);
    });
    warp.Write(has_passed, words);
  };
}

Action ArriveAtNamedBarrier(Register number, int threads) {
  return [=](Warp& warp) {
    auto& named = warp.memories->barriers().named;
    auto& barrier = named.try_emplace(KeyOf(warp, number), threads / kWarpSize).first->second;
    warp.arrival_phase = barrier.phase();
    barrier.Arrive(warp.memories->races(), warp.index);
  };
}

Action AwaitNamedBarrier(Register number) {
  return [=](Warp& warp) {
    const PhasedBarrier& barrier = warp.memories->barriers().named.at(KeyOf(warp, number));
    if (barrier.phase() == warp.arrival_phase) return warp.Retry(1);
    barrier.Pass(warp.memories->races(), warp.index);
  };
}

Action CopyBox(const BoxCopy& copy) {
  return [=](Warp& warp) {
    std::array<Access, kWarpSize> barriers{};
    ForEachAccess(warp, copy.barrier, kBarrierBytes,
                  [&](const Access& access) { barriers[access.thread] = access; });
    ForEachAccess(warp, copy.to, kWidestGpuAccess, [&](Access to) {
      const std::vector<std::byte> box = ReadBox(warp, to.thread, copy);
      Access barrier = barriers[to.thread];
      ForEachThread(copy.ranks ? warp.Read(*copy.ranks)[to.thread] : 1U << warp.rank,
                    [&](int rank) {
                      to.rank = barrier.rank = rank;
                      WriteBox(warp, box, to);
                      BarrierToChange(warp, barrier)
                          .Receive(warp.memories->races(), warp.index, std::ssize(box));
                    });
    });
  };
}

}  // namespace kiln::simulator
