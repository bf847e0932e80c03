#include "kiln/codegen/product/host/operands.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/turning.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kMostPhases = 8;
// Past this stride, each element of a strip would need a line and a page of its own.
constexpr int64_t kLongestLeftStride = 64;
// A costlier term is computed in a loop, rather than written out for each row of a square.
constexpr int kLargestUnrolledCost = 6;

Substitution ToLanes(Launcher& launcher, const SlotExtent& axis, int lanes, int phases, int phase) {
  const Extent length = *DivideExactly(axis.extent, phases);
  return {.axes = {
              {axis.slot, Chunked(launcher.terms, launcher.plan, length, lanes) * phases + phase}}};
}

std::optional<TermId> MainLoad(const Launcher& launcher, TermId term) {
  const Terms& terms = launcher.terms;
  const std::vector<TermId> loads = terms.Find({&term, 1}, TermKind::kLoad);
  if (loads.empty()) return std::nullopt;
  return std::ranges::max(loads, {}, [&](TermId load) {
    return std::pair(std::popcount(terms.AxesOf(load) & ~AxisBit(kLaneSlot)),
                     Nominal(launcher.plan.ElementsOf(terms[load].id)));
  });
}

}  // namespace

std::optional<int> PhasesAlong(Launcher& launcher, TermId term, const SlotExtent& axis) {
  Terms& terms = launcher.terms;
  const PlanBuilder& plan = launcher.plan;
  const std::optional<TermId> load = MainLoad(launcher, term);
  if (!load) return 1;
  const int lanes = LanesFor(plan.target(), ComputeType(terms[term].dtype), axis.extent);
  for (int phases = 1; phases <= kMostPhases && axis.extent.KnownFactor() % phases == 0;
       phases *= 2) {
    Rewriter to_lanes(terms, ToLanes(launcher, axis, std::min(lanes, 16), phases, 0));
    const std::optional<LaneWalk> walk = WalkOfLanes(terms, to_lanes(terms[*load].index));
    if (walk) return std::abs(walk->stride) == 1 ? std::optional(phases) : std::nullopt;
  }
  return std::nullopt;
}

TermId WithLanes(Launcher& launcher, TermId term, const SlotExtent& axis, int lanes, int phases,
                 int phase) {
  return Rewriter(launcher.terms, ToLanes(launcher, axis, lanes, phases, phase))(term);
}

bool IsStridedLoad(const Terms& terms, TermId term, int slot) {
  const Term& load = terms[term];
  return load.kind == TermKind::kLoad && load.operands[0] == Terms::kTrue &&
         std::ranges::all_of(load.index.addends, [&](const Index::Addend& addend) {
           return terms[addend.atom].kind == TermKind::kAxis ||
                  (terms.AxesOf(addend.atom) & AxisBit(slot)) == 0;
         });
}

TermId ReadableLeftOperand(Launcher& launcher, const Product& product, const Extent& runs) {
  const Terms& terms = launcher.terms;
  if (IsStridedLoad(terms, product.a, kKSlot) &&
      IsBelow(*StrideAlong(terms, terms[product.a].index, kKSlot), kLongestLeftStride + 1)) {
    return product.a;
  }
  return StoreOperand(
      launcher, product.a,
      std::to_array<SlotExtent>(
          {{kBatchSlot, product.batch}, {kMSlot, product.m * runs}, {kKSlot, product.k}}));
}

Scope AtRow(const Scope& outer, const SlotExtent& axis, Value first, int row, int tile_rows,
            bool starts_anywhere) {
  Scope scope = outer.Nested();
  if (!starts_anywhere && axis.extent.KnownFactor() % tile_rows == 0) {
    scope.Bind(axis.slot, first, row);
  } else {
    scope.Bind(axis.slot, Min(first + row, scope.builder().Int(axis.extent - 1)));
  }
  return scope;
}

Scope AtChunk(const Scope& outer, const Extent& length, Value first, int vector, int tile_vectors) {
  KernelBuilder& b = outer.builder();
  const Extent chunks = b.plan().CeilDiv(length, outer.lanes());
  Scope scope = outer.Nested();
  if (chunks.KnownFactor() % tile_vectors == 0) {
    scope.BindChunk(first, vector, length);
  } else {
    scope.BindChunk(Min(first + vector, b.Int(chunks - 1)), 0, length);
  }
  return scope;
}

Prefetcher::Prefetcher(Launcher& launcher, TermId term) {
  Terms& terms = launcher.terms;
  const std::optional<TermId> load = MainLoad(launcher, term);
  // An index that is itself loaded would have to be in range.
  if (!load || terms.IsPicked(*load)) return;
  buffer_ = terms[*load].id;
  offset_ = terms.ValueOf(Rewriter(terms, {.axes = {{kLaneSlot, 0}}})(terms[*load].index));
}

void Prefetcher::operator()(Scope& scope) const {
  if (offset_) scope.builder().Prefetch(scope.builder().Bind(buffer_), scope(*offset_));
}

Packer::Packer(Launcher& launcher, TermId term, SlotExtent across, SlotExtent depth,
               const TileShape& tile)
    : across_(std::move(across)), depth_(std::move(depth)), tile_(tile) {
  if (PhasesAlong(launcher, term, across_) != 1) phases_ = PhasesAlong(launcher, term, depth_);
  for (int phase = 0; phase < phases_.value_or(1); ++phase) {
    reads_.push_back(WithLanes(launcher, term, phases_ ? depth_ : across_, tile.lanes,
                               phases_.value_or(1), phase));
  }
}

void Packer::Pack(const Scope& outer, ir::MemoryId memory, const Extent& capacity, Span panels,
                  Span depth) const {
  KernelBuilder& b = outer.builder();
  const auto place = [&](Value panel, Value at) {
    return ((panel - panels.begin) * b.Int(capacity) + (at - depth.begin)) * tile_.columns();
  };
  const Terms& terms = outer.terms();
  const auto varies_by_lane = [&](TermId id) {
    return (terms.AxesOf(id) & AxisBit(kLaneSlot)) != 0;
  };
  if (phases_) {
    TurnSquares(outer, memory, place, panels, depth);
  } else if (std::ranges::any_of(terms.Find(reads_, TermKind::kQuotient), varies_by_lane)) {
    CopyChunks(outer, memory, place, panels, depth);
  } else {
    CopyLines(outer, memory, place, panels, depth);
  }
}

// Where the lanes' positions take divisions, as a convolution's windows do, each is made only once.
void Packer::CopyChunks(const Scope& outer, ir::MemoryId memory, const Place& place, Span panels,
                        Span depth) const {
  KernelBuilder& b = outer.builder();
  b.For(panels.begin * tile_.vectors, panels.end * tile_.vectors, 1, [&](Value chunk) {
    Scope lanes = AtChunk(outer, across_.extent, chunk, 0, tile_.vectors);
    lanes.Hoist(reads_, /*with_loads=*/false);
    b.For(depth.begin, depth.end, 1, [&](Value at) {
      Scope line = lanes.Nested();
      line.Bind(depth_.slot, at);
      b.Store(memory, place(chunk / tile_.vectors, at) + chunk % tile_.vectors * tile_.lanes,
              Splat(line(reads_[0]), tile_.lanes));
    });
  });
}

void Packer::CopyLines(const Scope& outer, ir::MemoryId memory, const Place& place, Span panels,
                       Span depth) const {
  KernelBuilder& b = outer.builder();
  b.For(depth.begin, depth.end, 1, [&](Value at) {
    Scope line = outer.Nested();
    line.Bind(depth_.slot, at);
    b.For(panels.begin, panels.end, 1, [&](Value panel) {
      for (int j = 0; j < tile_.vectors; ++j) {
        Scope scope = AtChunk(line, across_.extent, panel * tile_.vectors, j, tile_.vectors);
        b.Store(memory, place(panel, at) + j * tile_.lanes, Splat(scope(reads_[0]), tile_.lanes));
      }
    });
  });
}

void Packer::TurnSquares(const Scope& outer, ir::MemoryId memory, const Place& place, Span panels,
                         Span depth) const {
  KernelBuilder& b = outer.builder();
  const Value last_chunk = b.Int(b.plan().CeilDiv(across_.extent, tile_.lanes) - 1);
  b.For(panels.begin, panels.end, 1, [&](Value panel) {
    b.For(b.Int(0), tile_.vectors, 1, [&](Value j) {
      const Value first_row = Min(panel * tile_.vectors + j, last_chunk) * tile_.lanes;
      b.For(depth.begin / step(), (depth.end + (step() - 1)) / step(), 1, [&](Value chunk) {
        const Value corner = place(panel, chunk * step()) + j * tile_.lanes;
        TurnSquare(AtChunk(outer, *DivideExactly(depth_.extent, *phases_), chunk, 0, 1), first_row,
                   [&](Value distance, Value vector) {
                     b.Store(memory, corner + distance * tile_.columns(), vector);
                   });
      });
    });
  });
}

void Packer::TurnSquare(const Scope& chunk, Value first_row,
                        const std::function<void(Value, Value)>& store) const {
  KernelBuilder& b = chunk.builder();
  const int lanes = tile_.lanes;
  const int phases = *phases_;
  std::function<Value(Value, int)> read = [&](Value /*phase*/, int i) {
    return Splat(AtRow(chunk, across_, first_row, i, lanes)(reads_[0]), lanes);
  };
  if (chunk.terms().Cost(reads_) > kLargestUnrolledCost || phases > 1) {
    const ir::MemoryId squares = b.Local(chunk.terms()[reads_[0]].dtype, phases * lanes * lanes);
    b.For(b.Int(0), lanes, 1, [&](Value i) {
      Scope row = AtRow(chunk, across_, first_row + i, 0, lanes);
      for (int phase = 0; phase < phases; ++phase) {
        b.Store(squares, (i + phase * lanes) * lanes, Splat(row(reads_[phase]), lanes));
      }
    });
    read = [&b, squares, lanes](Value phase, int i) {
      return b.Load(squares, phase * (lanes * lanes) + i * lanes, lanes);
    };
  }
  b.For(b.Int(0), phases, 1, [&](Value phase) {
    std::vector<Value> square;
    square.reserve(lanes);
    for (int i = 0; i < lanes; ++i) square.push_back(read(phase, i));
    square = Turn(std::move(square));
    for (int i = 0; i < lanes; ++i) store(phase + i * phases, square[i]);
  });
}

}  // namespace kiln
