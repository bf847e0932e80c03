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

// A thread's box, and the parts of it that lie within the tensor.
struct PlacedBox {
  struct Row {
    int64_t start;  // In the box.
    Access global;
  };

  PlacedBox(const Warp& warp, int thread, const Box& box) {
    const MappedTensor& tensor = warp.tensors[warp.Read(box.map)[thread]];
    const auto at = [&](int i) { return static_cast<int64_t>(warp.Read(box.corner[i])[thread]); };
    const auto [column, first_row, matrix] = std::array{at(0), at(1), at(2)};
    if (column < 0) throw Offence{thread, "copies at a negative column"};
    const int bytes = std::clamp<int64_t>((tensor.shape[0] - column) * tensor.element_bytes, 0,
                                          kSwizzledRowBytes);
    contents.resize(tensor.box_rows * kSwizzledRowBytes);
    starts_outside = first_row < 0 || matrix < 0;
    if (bytes == 0 || matrix < 0 || matrix >= tensor.shape[2]) return;
    const int64_t end_row = std::min(first_row + tensor.box_rows, tensor.shape[1]);
    for (int64_t row = std::max<int64_t>(first_row, 0); row < end_row; ++row) {
      const int64_t offset =
          column * tensor.element_bytes + row * tensor.strides[0] + matrix * tensor.strides[1];
      rows.push_back({(row - first_row) * kSwizzledRowBytes,
                      {thread, tensor.memory, offset, bytes, kWidestGpuAccess}});
    }
  }

  // Visits each chunk of the contents, with its place in shared memory.
  void ForEachChunk(const Warp& warp, Access shared, auto visit) {
    const auto start = static_cast<int64_t>(warp.memories->AddressOf(shared.memory));
    const int64_t first = start + shared.offset;
    if (first % kSwizzledRowBytes != 0)
      throw Offence{shared.thread, "copies at the middle of a row"};
    for (int64_t byte = 0; byte < std::ssize(contents); byte += shared.bytes) {
      shared.offset = Swizzled(first + byte) - start;
      visit(shared, &contents[byte]);
    }
  }

  std::vector<std::byte> contents;  // What lies outside the tensor is 0.
  std::vector<Row> rows;
  bool starts_outside = false;
};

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

Action SendWord(const Operand& to, Register word, const Operand& barrier) {
  return [=](Warp& warp) {
    const Words words = warp.Read(word);
    ForEachAccess(warp, to, sizeof(uint32_t), [&](const Access& access) {
      warp.memories->Write(warp, access, &words[access.thread]);
    });
    ForEachAccess(warp, barrier, kBarrierBytes, [&](const Access& access) {
      BarrierToChange(warp, access).Receive(warp.memories->races(), warp.index, sizeof(uint32_t));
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
    ForEachAccess(warp, copy.box.shared, kWidestGpuAccess, [&](Access to) {
      PlacedBox box(warp, to.thread, copy.box);
      for (const auto& [start, from] : box.rows) {
        std::memcpy(&box.contents[start], warp.memories->Read(warp, from), from.bytes);
      }
      Access barrier = barriers[to.thread];
      ForEachThread(copy.ranks ? warp.Read(*copy.ranks)[to.thread] : 1U << warp.rank,
                    [&](int rank) {
                      to.rank = barrier.rank = rank;
                      box.ForEachChunk(warp, to, [&](const Access& access, const std::byte* chunk) {
                        warp.memories->Write(warp, access, chunk);
                      });
                      BarrierToChange(warp, barrier)
                          .Receive(warp.memories->races(), warp.index, std::ssize(box.contents));
                    });
    });
  };
}

Action StartBoxStore(const Box& box) {
  return [=](Warp& warp) {
    ForEachAccess(warp, box.shared, kWidestGpuAccess, [&](const Access& from) {
      PlacedBox placed(warp, from.thread, box);
      if (placed.starts_outside) throw Offence{from.thread, "stores a box at a negative position"};
      placed.ForEachChunk(warp, from, [&](const Access& access, std::byte* chunk) {
        std::memcpy(chunk, warp.memories->Read(warp, access), access.bytes);
      });
      warp.store_groups.back().emplace_back([=](Warp& waiting) mutable {
        placed.ForEachChunk(waiting, from, [&](const Access& access, const std::byte* chunk) {
          if (std::memcmp(chunk, waiting.memories->Read(waiting, access), access.bytes) != 0) {
            throw Offence{from.thread, "waits for the store of a box that has been overwritten"};
          }
        });
        for (const auto& [start, to] : placed.rows)
          waiting.memories->Write(waiting, to, &placed.contents[start]);
      });
    });
  };
}

void CommitBoxStores(Warp& warp) { warp.store_groups.emplace_back(); }

Action AwaitBoxStores(size_t pending_groups) {
  return [=](Warp& warp) { warp.Finish(warp.store_groups, pending_groups); };
}

}  // namespace kiln::simulator
