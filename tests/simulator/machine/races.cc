#include "tests/simulator/machine/races.h"

#include <algorithm>

#include "kiln/base/rounding.h"

namespace kiln::simulator {

RaceDetector::RaceDetector(int warps, int64_t bytes, int cell_bytes)
    : warps_(warps),
      cell_shift_(std::countr_zero(static_cast<unsigned>(cell_bytes))),
      seen_(static_cast<size_t>(warps) * warps),
      cells_(CeilDiv(bytes, cell_bytes)) {}

void RaceDetector::Reset() { Meet(0, warps_); }

void RaceDetector::Meet(int first_warp, int count) {
  ++now_;
  for (int warp = first_warp; warp < first_warp + count; ++warp) {
    std::fill_n(&seen_[warp * warps_ + first_warp], count, now_);
  }
}

void RaceDetector::Acquire(int warp, int other, uint32_t released) {
  uint32_t& seen = seen_[warp * warps_ + other];
  seen = std::max(seen, released);
}

void RaceDetector::Release(int warp, Clock& clock) {
  clock.resize(warps_);
  for (int other = 0; other < warps_; ++other) {
    clock[other] = std::max(clock[other], seen_[warp * warps_ + other]);
  }
  clock[warp] = Release();
}

void RaceDetector::Acquire(int warp, const Clock& clock) {
  for (int other = 0; other < std::ssize(clock); ++other) Acquire(warp, other, clock[other]);
}

bool RaceDetector::MayOverlap(const Visit& earlier, const Visit& visit) const {
  return !HasSeen(visit.warp, earlier) &&
         (earlier.warp != visit.warp || earlier.thread != visit.thread);
}

void RaceDetector::Join(Crowd& crowd, const Visit& visit) const {
  auto& [last, other] = crowd;
  const bool keeps_other = other.warp != visit.warp && !HasSeen(visit.warp, other);
  if (MayOverlap(last, visit) && (last.warp != visit.warp || !keeps_other)) other = last;
  last = visit;
}

std::optional<RaceDetector::Visit> RaceDetector::Note(const Visit& visit, int64_t offset,
                                                      int bytes) {
  using enum Use;
  const Use use = visit.use;
  if (use == kVolatile) return std::nullopt;
  for (int64_t i = offset >> cell_shift_; i <= (offset + bytes - 1) >> cell_shift_; ++i) {
    Cell& cell = cells_[i];
    if (use != kRewrite && MayOverlap(cell.write, visit)) return cell.write;
    if (use != kRead && use != kRaise) {
      for (const Visit& read : cell.reads) {
        if (MayOverlap(read, visit)) return read;
      }
    }
    if (use != kAtomic && use != kRaise) {
      for (const Visit& atomic : cell.atomics) {
        if (MayOverlap(atomic, visit) && (use != kRead || atomic.use != kRaise)) return atomic;
      }
    }
    if (use == kWrite || use == kRewrite) {
      cell.write = visit;
    } else {
      Join(use == kRead ? cell.reads : cell.atomics, visit);
    }
  }
  return std::nullopt;
}

}  // namespace kiln::simulator
