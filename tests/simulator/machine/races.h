#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tests/simulator/machine/warp.h"

namespace kiln::simulator {

enum class Use : uint8_t {
  kRead,
  kWrite,
  kRewrite,  // A write of the bytes that are there. Threads may all write the same value.
  kAtomic,
  kRaise,     // An atomic that moves a word only one way. A stale read of such a word is sound.
  kVolatile,  // Meant to race.
};

// Finds accesses to a cluster's shared memory that no barrier keeps apart, with vector clocks.
class RaceDetector {
 public:
  struct Visit {
    uint32_t time = 0;
    uint16_t warp = 0;
    uint8_t thread = 0;
    Use use = Use::kRead;
  };

  // Accesses are to whole cells.
  RaceDetector(int warps, int64_t bytes, int cell_bytes);

  // Starts a new cluster.
  void Reset();
  // Orders all that these warps have done before all that they will do.
  void Meet(int first_warp, int count);
  // The two halves of a cluster's barrier: the time that a warp released, and another takes it up.
  uint32_t Release() { return ++now_; }
  void Acquire(int warp, int other, uint32_t released);
  // The same for a barrier that only some warps meet at, which passes on what they have seen.
  using Clock = std::vector<uint32_t>;  // By warp.
  void Release(int warp, Clock& clock);
  void Acquire(int warp, const Clock& clock);

  Visit VisitOf(int warp, int thread, Use use) const {
    return {now_, static_cast<uint16_t>(warp), static_cast<uint8_t>(thread), use};
  }
  bool HasSeen(int warp, const Visit& visit) const {
    return visit.time < seen_[warp * warps_ + visit.warp];
  }
  // Gives an earlier visit that this one races with.
  std::optional<Visit> Note(const Visit& visit, int64_t offset, int bytes);

 private:
  // Of many visits that may overlap, the last, and one that is as far from it as any.
  using Crowd = std::array<Visit, 2>;
  struct Cell {
    Visit write;
    Crowd reads;
    Crowd atomics;
  };

  bool MayOverlap(const Visit& earlier, const Visit& visit) const;
  void Join(Crowd& crowd, const Visit& visit) const;

  int warps_;
  int cell_shift_;
  uint32_t now_ = 0;
  std::vector<uint32_t> seen_;  // By two warps: the first follows what the second did before this.
  std::vector<Cell> cells_;
};

}  // namespace kiln::simulator
