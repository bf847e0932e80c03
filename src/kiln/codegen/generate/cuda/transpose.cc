// A block turns a tile of each crossing load in shared memory, so that both its reads and its
// writes are coalesced.

#include <algorithm>
#include <deque>
#include <memory>
#include <numeric>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/cuda/schedules.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kThreads = 256;
constexpr int kMostSharedBytes = 40 << 10;

class TransposeSchedule {
 public:
  TransposeSchedule(Launcher& launcher, const Transposition& shape)
      : terms_(launcher.terms), plan_(launcher.plan), shape_(shape) {
    int bytes = 0;
    int widest = 2;
    for (const TermId load : shape.crossing) {
      bytes += SizeOf(terms_[load].dtype);
      widest = std::max(widest, SizeOf(terms_[load].dtype));
    }
    const auto lanes = [&](const Extent& length) {
      return static_cast<int>(std::gcd<int64_t>(length.KnownFactor(), 16 / widest));
    };
    read_lanes_ = lanes(shape.read_length);
    write_lanes_ = lanes(shape.write_length);
    const bool is_wide = read_lanes_ * write_lanes_ > 1 && terms_.Cost(RootsOf(shape.stages)) < 100;
    side_ = is_wide && bytes * 64 * 65 <= kMostSharedBytes ? 64 : 32;
    read_lanes_ = std::min(read_lanes_, side_ * side_ / kThreads);
    write_lanes_ = std::min(write_lanes_, side_ * side_ / kThreads);
    code_ = Vectorize(terms_, plan_, shape, read_lanes_, write_lanes_);
    read_tiles_ = plan_.CeilDiv(shape.read_length, side_);
    write_tiles_ = plan_.CeilDiv(shape.write_length, side_);
  }

  Extent Blocks() const { return shape_.batches * read_tiles_ * write_tiles_; }

  void Emit(KernelBuilder& b, Value block, Value /*last*/) const {
    const Value line = block / b.Int(write_tiles_, kI32);
    const Value batch = line / b.Int(read_tiles_, kI32);
    const Side read{Transposition::kReadSlot, shape_.read_length, line % b.Int(read_tiles_, kI32)};
    const Side write{Transposition::kWriteSlot, shape_.write_length,
                     block % b.Int(write_tiles_, kI32)};
    Scope reading(b, terms_, read_lanes_);
    Scope writing(b, terms_, write_lanes_);
    reading.Bind(kRowSlot, batch);
    writing.Bind(kRowSlot, batch);
    std::deque<Visit> reads = Visits(reading, read, write);
    std::deque<Visit> writes = Visits(writing, write, read);

    std::vector<TermId> direct;
    terms_.Walk(RootsOf(code_.stages), [&](TermId term) {
      if (std::ranges::count(code_.uses, term) > 0) return false;
      const bool is_plain = terms_[term].kind == TermKind::kLoad &&
                            terms_.Find({&term, 1}, TermKind::kLoad).size() == 1;
      if (is_plain) direct.push_back(term);
      return true;
    });
    for (Visit& visit : reads) visit.scope.Preload(code_.reads);
    for (Visit& visit : writes) visit.scope.Preload(direct);

    // The odd pitch spreads a column of the tile over the banks.
    const int pitch = side_ + 1;
    std::vector<ir::MemoryId> tiles;
    for (const TermId load : code_.reads) {
      tiles.push_back(b.Shared(terms_[load].dtype, side_ * pitch));
      for (Visit& visit : reads) {
        b.Store(tiles.back(), visit.across * pitch + visit.along,
                Splat(visit.scope(load), read_lanes_));
      }
    }
    b.Barrier();
    for (auto& [scope, along, across] : writes) {
      const Value offsets = (along + b.LaneIndex({kI32, write_lanes_})) * pitch + across;
      for (size_t i = 0; i < tiles.size(); ++i)
        scope.Define(code_.uses[i], b.Load(tiles[i], offsets));
      scope.Write(EvaluateMaps(scope, code_.stages));
    }
  }

 private:
  struct Side {
    int slot;
    Extent length;
    Value tile;
  };

  // One vector of a thread's, and where it is in the tile.
  struct Visit {
    Scope scope;
    Value along;
    Value across;
  };

  std::deque<Visit> Visits(const Scope& outer, const Side& along, const Side& across) const {
    KernelBuilder& b = outer.builder();
    const int chunks = side_ / outer.lanes();
    const Value chunk = b.Thread() % chunks;
    const Value line = b.Thread() / chunks;
    const DType dtype = outer.CounterType(along.length * across.length);
    const Value first_line = Convert(across.tile, dtype) * side_ + Convert(line, dtype);
    const auto bound = [&](const Side& side) {
      return side.length.KnownFactor() % side_ == 0 ? std::nullopt : std::optional(side.length);
    };
    std::deque<Visit> visits;
    for (int plus = 0; plus < side_; plus += kThreads / chunks) {
      Scope scope = outer.Nested();
      scope.Bind(across.slot, first_line, plus);
      if (bound(across)) scope.Restrict(first_line + plus < b.Int(across.length, dtype));
      scope.BindChunk(Convert(along.tile, dtype) * chunks + Convert(chunk, dtype), 0, bound(along));
      visits.push_back({std::move(scope), chunk * outer.lanes(), line + plus});
    }
    return visits;
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const Transposition shape_;
  int read_lanes_ = 1;
  int write_lanes_ = 1;
  int side_ = 0;
  VectorizedTransposition code_;
  Extent read_tiles_;
  Extent write_tiles_;
};

}  // namespace

Job CudaTranspose(Launcher& launcher, const Transposition& transposition) {
  const auto schedule = std::make_shared<TransposeSchedule>(launcher, transposition);
  return {.name = "transposing map, through shared memory",
          .tasks = schedule->Blocks(),
          .block = {kThreads},
          .emit = std::bind_front(&TransposeSchedule::Emit, schedule),
          .runs_alone = true};
}

}  // namespace kiln
