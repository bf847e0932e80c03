#include "kiln/codegen/product/host/query_panel.h"

#include <algorithm>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/host/turning.h"
#include "kiln/codegen/ir/math/functions.h"

namespace kiln {

using ir::MemoryId;
using ir::Value;

namespace {

// Rows that lie far apart, as one head's do among all heads', fall into few of the cache's sets.
// Every panel of queries would fetch them again.
bool IsWorthPacking(const Launcher& launcher, const Product& shape, TermId load,
                    const Extent& width) {
  constexpr int64_t kFewestReaders = 256;
  const Terms& terms = launcher.terms;
  if (terms[load].kind != TermKind::kLoad) return false;
  const std::optional<Extent> stride = StrideAlong(terms, terms[load].index, kNSlot);
  return stride && launcher.plan.Usual(*stride - width * 8).value_or(-1) >= 0 &&
         !launcher.plan.IsUsuallyBelow(shape.m, kFewestReaders);
}

}  // namespace

QueryPanel::QueryPanel(Launcher& launcher, std::span<const Product> products, const Extent& width,
                       std::span<const TermId> uses, std::optional<int> vectors)
    : launcher_(launcher),
      terms_(launcher.terms),
      plan_(launcher.plan),
      shape_(products[0]),
      queries_{kMSlot, shape_.m},
      width_{kWidthSlot, width},
      tile_(ChooseTile(plan_.target(), shape_.dtype, kBlockKeys, shape_.m, vectors)),
      value_tile_(ChooseTile(plan_.target(), shape_.dtype, width, shape_.m, tile_.vectors)),
      padded_width_(plan_.CeilDiv(width + value_tile_.rows - 1, lanes()) * lanes()),
      panels_(plan_.CeilDiv(shape_.m, queries())),
      b_(plan_),
      results_(b_.ThreadScratch(shape_.dtype, padded_width_ * lanes())) {
  for (const Product& product : products) {
    Packer packer(launcher, product.a, queries_, {kKSlot, product.k}, tile_);
    const Extent depth = plan_.CeilDiv(product.k, packer.step()) * packer.step();
    products_.push_back({product, std::move(packer), depth,
                         b_.ThreadScratch(shape_.dtype, depth * queries()), NewBlock()});
  }
  for (const TermId use : uses) uses_.push_back(WithLanes(use));
  FindTurnedLoads(uses);
}

TermId QueryPanel::Readable(Launcher& launcher, const Product& shape, TermId term,
                            const SlotExtent& last, int summed_slot) {
  if (IsStridedLoad(launcher.terms, term, summed_slot) &&
      !IsWorthPacking(launcher, shape, term, last.extent))
    return term;
  return StoreOperand(
      launcher, term,
      std::to_array<SlotExtent>({{kBatchSlot, shape.batch}, {kNSlot, shape.n}, last}));
}

TermId QueryPanel::WithLanes(TermId term) const {
  return kiln::WithLanes(launcher_, term, queries_, lanes());
}

MemoryId QueryPanel::NewBlock() {
  return b_.ThreadScratch(shape_.dtype, int64_t{kBlockKeys + tile_.rows} * queries());
}

MemoryId QueryPanel::NewSums() { return b_.ThreadScratch(shape_.dtype, padded_width_ * queries()); }

void QueryPanel::Clear(MemoryId sums) {
  b_.For(b_.Int(0), b_.Int(padded_width_ * queries()), lanes(),
         [&](Value at) { b_.Store(sums, at, b_.Constant({shape_.dtype, lanes()}, 0.0)); });
}

void QueryPanel::FindTurnedLoads(std::span<const TermId> uses) {
  constexpr size_t kMostTurnedLoads = 4;
  constexpr AxisSet kBoth = AxisBit(kMSlot) | AxisBit(kNSlot);
  for (const TermId load : terms_.Find(uses, TermKind::kLoad)) {
    if (turned_.size() == kMostTurnedLoads || (terms_.AxesOf(load) & kBoth) != kBoth ||
        !terms_.Find({&load, 1}, TermKind::kResult).empty()) {
      continue;
    }
    Packer packer(launcher_, load, queries_, {kNSlot, shape_.n}, tile_);
    if (packer.step() != lanes()) continue;
    turned_.push_back({WithLanes(load), std::move(packer),
                       b_.ThreadScratch(terms_[load].dtype, int64_t{kBlockKeys} * queries())});
  }
}

void QueryPanel::ForEachPanel(const std::function<void(Scope&, Value)>& body) {
  b_.For(b_.FirstTask(), b_.LastTask(), 1, [&](Value task) {
    Scope scope(b_, terms_, lanes());
    scope.Bind(kBatchSlot, task / b_.Int(panels_));
    // Taking panels from both ends in turn evens out the work under a causal mask.
    const Value turn = task % b_.Int(panels_);
    body(scope, Select(Eq(turn & 1, 0), b_.Int(panels_ - 1) - (turn >> 1), turn >> 1));
  });
}

void QueryPanel::ForEachBlock(Scope& scope, Value panel, const ScoreMask& mask,
                              const std::function<void(const Scope&, Span)>& body) {
  const Span panels{panel, panel + 1};
  for (const Packed& each : products_) {
    each.packer.Pack(scope, each.queries, each.depth, panels, {b_.Int(0), b_.Int(each.product.k)});
  }
  const Span own{panel * queries(), panels.end * queries()};
  const Span keys = mask.Keys(scope, own);
  const int step = mask.has_table() ? kBlockKeys : turned_.empty() ? 1 : lanes();
  b_.For(keys.begin / step * step, keys.end, kBlockKeys, [&](Value begin) {
    const Span block{begin, Min(begin + kBlockKeys, keys.end)};
    Scope inner = scope.Nested();
    b_.If(~mask.IsEmpty(inner, own, block), [&] {
      for (const Packed& each : products_) MultiplyByKeys(inner, block, each);
      for (const TurnedLoad& load : turned_)
        load.packer.Pack(inner, load.memory, kBlockKeys, panels, block);
      body(inner, block);
    });
  });
}

void QueryPanel::ForEachVector(const Scope& scope, Value panel,
                               const std::function<void(Vector&)>& body) {
  b_.For(b_.Int(0), tile_.vectors, 1, [&](Value number) {
    const Value chunk = panel * tile_.vectors + number;
    Vector vector{AtChunk(scope, shape_.m, chunk, 0, tile_.vectors),
                  {chunk * lanes(), (chunk + 1) * lanes()},
                  number * lanes()};
    vector.scope.Hoist(uses_);
    body(vector);
  });
}

void QueryPanel::ForEachKey(const Vector& vector, Span block,
                            const std::function<void(Scope&, Value)>& body) {
  b_.For(block.begin, block.end, 1, [&](Value key) {
    const Value place = (key - block.begin) * queries() + vector.column;
    Scope at = vector.scope.Nested();
    at.Bind(kNSlot, key);
    for (const Packed& each : products_) {
      at.DefineResult(each.product.epilogue.result, b_.Load(each.memory, place, lanes()));
    }
    for (const TurnedLoad& load : turned_)
      at.Define(load.use, b_.Load(load.memory, place, lanes()));
    body(at, place);
  });
}

// Under a soft cap most scores are small, and a polynomial will do.
Value QueryPanel::Evaluate(Scope& at, TermId term) {
  for (const TermId id : terms_.Find({&term, 1}, TermKind::kApply)) {
    const Term& cap = terms_[id];
    if (cap.op != Op::kTanh || cap.dtype != kF32 || at.Find(id) ||
        terms_.Find({&id, 1}, TermKind::kResult).empty()) {
      continue;
    }
    const Value x = at(cap.operands[0]);
    const ir::Variable tanh = b_.Var(ir::TanhNearZero(x));
    b_.If(AnyLane(ir::Unary(ir::Opcode::kAbs, x) >= ir::kTanhNearZero),
          [&] { tanh.Set(ir::Elementwise(Op::kTanh, x)); });
    at.Define(id, tanh.Get());
  }
  return Splat(at(term), lanes());
}

std::vector<Value> QueryPanel::LoadLine(MemoryId memory, Value line) {
  std::vector<Value> vectors;
  vectors.reserve(tile_.vectors);
  for (int j = 0; j < tile_.vectors; ++j) {
    vectors.push_back(b_.Load(memory, line * queries() + j * lanes(), lanes()));
  }
  return vectors;
}

void QueryPanel::MultiplyByKeys(const Scope& scope, Span block, const Packed& packed) {
  const Prefetcher prefetch(launcher_, packed.product.b);
  b_.For(block.begin, block.end, tile_.rows, [&](Value key) {
    const RegisterTile tile(b_, shape_.dtype, tile_);
    b_.For(b_.Int(0), b_.Int(packed.product.k), 1, [&](Value k) {
      const auto element = [&](int i) {
        Scope at = scope.Nested();
        at.Bind(kKSlot, k);
        at.Bind(kNSlot, Min(key + i, block.end - 1));
        return at(packed.product.b);
      };
      // One line of the next block a step.
      Scope ahead = scope.Nested();
      ahead.Bind(kKSlot, k);
      ahead.Bind(kNSlot, key + (k & (kMostTileRows - 1)), kBlockKeys);
      prefetch(ahead);
      tile.Add(element, LoadLine(packed.queries, k));
    });
    tile.Flush(packed.memory, (key - block.begin) * queries(), queries(), b_.Bits({kBool}, 1));
  });
}

void QueryPanel::AddValues(const Scope& scope, Span block, MemoryId weights, TermId values,
                           MemoryId sums, std::optional<MemoryId> decay) {
  const Prefetcher prefetch(launcher_, values);
  const int rows = value_tile_.rows;
  b_.For(b_.Int(0), b_.Int(width_.extent), rows, [&](Value first) {
    const RegisterTile tile(b_, shape_.dtype, value_tile_);
    b_.For(block.begin, block.end, 1, [&](Value key) {
      Scope step = scope.Nested();
      step.Bind(kNSlot, key);
      Scope ahead = scope.Nested();
      ahead.Bind(kNSlot, key, kBlockKeys);
      ahead.Bind(kWidthSlot, first);
      prefetch(ahead);
      tile.Add([&](int i) { return AtRow(step, width_, first, i, rows)(values); },
               LoadLine(weights, key - block.begin));
    });
    for (int j = 0; j < value_tile_.vectors; ++j) {
      const Value factor = decay ? b_.Load(*decay, j * lanes(), lanes()) : Value();
      for (int i = 0; i < rows; ++i) {
        const Value at = first * queries() + (i * queries() + j * lanes());
        const Value earlier = b_.Load(sums, at, lanes());
        b_.Store(sums, at,
                 factor ? MulAdd(earlier, factor, tile.Sum(i, j)) : earlier + tile.Sum(i, j));
      }
    }
  });
}

ResultWriter QueryPanel::WriterFor(const Epilogue& epilogue) const {
  return {launcher_, epilogue, shape_.batch, shape_.m, width_, lanes()};
}

void QueryPanel::Write(const ResultWriter& writer, const Scope& scope, Value panel, MemoryId sums,
                       const std::function<Value(Value)>& scale) {
  const Value pitch = b_.Int(padded_width_);
  b_.For(b_.Int(0), queries(), lanes(), [&](Value column) {
    const Value factor = scale ? scale(column) : Value();
    b_.For(b_.Int(0), b_.Int(width_.extent), lanes(), [&](Value first) {
      std::vector<Value> square(lanes());
      for (int i = 0; i < lanes(); ++i) {
        square[i] = b_.Load(sums, first * queries() + column + i * queries(), lanes());
        if (factor) square[i] = square[i] * factor;
      }
      square = Turn(std::move(square));
      for (int i = 0; i < lanes(); ++i) b_.Store(results_, first + pitch * i, square[i]);
    });
    const Value first_row = panel * queries() + column;
    writer.Write(scope, {first_row, first_row + lanes()}, {b_.Int(0), pitch / lanes()},
                 [&](Value row, Value chunk) {
                   return b_.Load(results_, (row - first_row) * pitch + chunk * lanes(), lanes());
                 });
  });
}

void QueryPanel::Launch(const ResultWriter& writer, const std::string& name, const Extent& runs) {
  writer.Launch(b_, Format("{}, {} queries by {} keys", name, queries(), kBlockKeys),
                shape_.batch * panels_, shape_.n * 2 * std::ssize(products_), runs);
}

}  // namespace kiln
