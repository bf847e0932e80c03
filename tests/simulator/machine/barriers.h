#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include "tests/simulator/machine/races.h"

namespace kiln::simulator {

// A barrier at which arriving and waiting are separate steps: an mbarrier, or one that bar.arrive
// names. A phase ends when all have arrived, and the bytes that they announced have too.
class PhasedBarrier {
 public:
  explicit PhasedBarrier(int64_t arrivals) : arrivals_(arrivals), missing_arrivals_(arrivals) {}

  uint32_t phase() const { return phase_; }

  void Arrive(RaceDetector& races, int warp, int64_t announced_bytes = 0) {
    --missing_arrivals_;
    Receive(races, warp, -announced_bytes);
  }
  void Receive(RaceDetector& races, int warp, int64_t bytes) {
    races.Release(warp, arriving_);
    missing_bytes_ -= bytes;
    if (missing_arrivals_ != 0 || missing_bytes_ != 0) return;
    ++phase_;
    missing_arrivals_ = arrivals_;
    passed_ = arriving_;
  }
  void Pass(RaceDetector& races, int warp) const { races.Acquire(warp, passed_); }

 private:
  int64_t arrivals_;
  int64_t missing_arrivals_;
  int64_t missing_bytes_ = 0;
  uint32_t phase_ = 0;
  RaceDetector::Clock arriving_;
  RaceDetector::Clock passed_;
};

// Of one cluster.
struct Barriers {
  std::deque<PhasedBarrier> in_memory;  // An mbarrier's word holds its place here, plus 1.
  std::map<std::pair<int, uint64_t>, PhasedBarrier> named;  // By rank and number.
};

}  // namespace kiln::simulator
