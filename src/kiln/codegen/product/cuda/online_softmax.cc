#include "kiln/codegen/product/cuda/online_softmax.h"

#include <array>
#include <limits>
#include <numbers>
#include <vector>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/product/cuda/soft_cap.h"

namespace kiln::cuda {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

using Combine = std::function<Value(Value, Value)>;

Value ForBothColumns(Value rows) { return ir::Shuffle({&rows, 1}, {0, 0, 1, 1}); }

// Folds each of a thread's two rows of the fragments.
Value FoldRows(const Sums& sums, const Combine& combine) {
  Value four = sums.at(0, 0).Get();
  for (int i = 1; i < sums.fragments(); ++i) four = combine(four, sums.at(0, i).Get());
  return combine(ir::Shuffle({&four, 1}, {0, 2}), ir::Shuffle({&four, 1}, {1, 3}));
}

// Folds the four threads that share a row.
Value FoldThreads(Value rows, const Combine& combine) {
  for (const int bit : {1, 2}) {
    rows = combine(rows, WarpShuffle(rows, rows.builder().LaneOfWarp() ^ bit));
  }
  return rows;
}

// exp(scale * x - shift), for each row's shift.
void Exponentiate(const Sums& sums, Value scale, Value shift) {
  // Past this, the rounding of the shift would show, so it is subtracted from rounded scores.
  constexpr double kLargestFusedShift = 1024;
  const Value is_large = ir::Abs(shift) > kLargestFusedShift;
  shift.builder().If(AnyLane(is_large), [&] {
    sums.Change([&](Value x) {
      return Select(ForBothColumns(is_large), x * scale - ForBothColumns(shift), x);
    });
  });
  const bool is_binary = sums.dtype() == kF32;
  const double unit = is_binary ? std::numbers::log2e : 1;
  const Value slope = ForBothColumns(Select(is_large, unit, scale * unit));
  const Value offset = ForBothColumns(Select(is_large, 0.0, shift * -unit));
  sums.Change([&](Value x) {
    const Value exponent = MulAdd(x, slope, offset);
    return is_binary ? ir::Intrinsic("ex2.approx.ftz.f32", {exponent}) : ir::Exp(exponent);
  });
}

}  // namespace

PairedScores::PairedScores(Launcher& launcher, const Attention& attention,
                           const ScoreMask::Tile& tile)
    : terms(launcher.terms), attention(attention), mask(launcher, attention, tile) {
  Rewriter in_pairs(
      launcher.terms,
      {.axes = {{kNSlot, Chunked(launcher.terms, launcher.plan, attention.scores.n, 2)}}});
  weight = in_pairs(attention.weight);
  live = in_pairs(mask.live());
  unscaled = launcher.terms.Cast(in_pairs(mask.unmasked()), attention.scores.dtype);
  const Term& last = terms[unscaled];
  if (last.kind == TermKind::kApply && (last.op == Op::kMul || last.op == Op::kDiv)) {
    for (int side = 1; side >= (last.op == Op::kMul ? 0 : 1) && !scale; --side) {
      const TermId factor = last.operands[side];
      if ((terms.AxesOf(factor) & ~AxisBit(kBatchSlot)) != 0 ||
          !terms.Find({&factor, 1}, TermKind::kResult).empty()) {
        continue;
      }
      scale = factor;
      scaling = last.op;
      unscaled = last.operands[1 - side];
    }
  }
  if (IsNarrow(attention.weight_type)) unscaled = WithoutDivisions(launcher.terms, unscaled);
  if (terms[unscaled].dtype == kF32)
    cap = FindCap(terms, {&unscaled, 1}, attention.scores.epilogue.result);
}

OnlineSoftmax::OnlineSoftmax(KernelBuilder& b, const PairedScores& scores, Value batch,
                             Value first_query)
    : b_(b),
      scores_(scores),
      batch_(batch),
      first_query_(first_query),
      largest_(b.Var(b.Constant({scores.attention.scores.dtype, 2}, kMinusInfinity))),
      own_total_(b.Var(b.Constant({scores.attention.scores.dtype, 2}, 0.0))) {}

Scope OnlineSoftmax::BatchScope() const {
  Scope scope(b_, scores_.terms, 2);
  scope.Bind(kBatchSlot, batch_);
  return scope;
}

void OnlineSoftmax::ChangePairs(const Sums& tile, Value first_key, const Change& change) const {
  const Product& shape = scores_.attention.scores;
  const Value query = first_query_ + (b_.LaneOfWarp() >> 2);
  const Value pair = (first_key >> 1) + (b_.LaneOfWarp() & 3);
  const bool is_ragged = shape.n.KnownFactor() % tile.columns() != 0;
  std::array rows{BatchScope(), BatchScope()};
  for (const int half : {0, 1}) {
    rows[half].Bind(kMSlot, query, 8 * half);
    rows[half].Restrict(query + 8 * half < b_.Int(shape.m, kI32));
    rows[half].Hoist({&scores_.unscaled, 1});
  }
  for (int i = 0; i < tile.fragments(); ++i) {
    std::array<Value, 2> halves;
    for (const int half : {0, 1}) {
      Scope scope = rows[half].Nested();
      scope.BindChunk(pair, 4 * i, is_ragged ? std::optional(shape.n) : std::nullopt);
      const Value own = Lanes(tile.at(0, i).Get(), 2 * half, 2);
      halves[half] = Splat(change(scope, own, (pair + 4 * i) * 2), 2);
    }
    tile.at(0, i).Set(ir::Concat(halves));
  }
}

void OnlineSoftmax::Score(const Sums& products, Value first_key) const {
  const std::optional<TermId>& cap = scores_.cap;
  ChangePairs(products, first_key, [&](Scope& scope, Value product, Value /*key*/) {
    scope.DefineResult(scores_.attention.scores.epilogue.result, product);
    return scope(cap ? scores_.terms[*cap].operands[0] : scores_.unscaled);
  });
  if (!cap) return;
  ApplyTanh(products);
  ChangePairs(products, first_key, [&](Scope& scope, Value capped, Value /*key*/) {
    scope.Define(*cap, capped);
    return scope(scores_.unscaled);
  });
}

// Gives the factor that is still to be applied. Only an ordinary positive one can wait.
Value OnlineSoftmax::Scale(const Sums& scores) const {
  constexpr double kLargest = 0x1p40;
  if (!scores_.scale) return b_.Constant(scores.dtype(), 1.0);
  const Value scale = BatchScope()(*scores_.scale);
  const Value can_wait = (scale > 1 / kLargest) & (scale < kLargest);
  const bool divides = scores_.scaling == Op::kDiv;
  b_.If(~can_wait,
        [&] { scores.Change([&](Value x) { return divides ? x / scale : x * scale; }); });
  return Select(can_wait, divides ? 1.0 / scale : scale, 1.0);
}

void OnlineSoftmax::Mask(const Sums& scores, Value first_key) const {
  const Extent& keys = scores_.attention.scores.n;
  const bool is_ragged = keys.KnownFactor() % scores.columns() != 0;
  const Span own_keys{first_key, first_key + scores.columns()};
  Scope batch = BatchScope();
  const Value is_whole =
      Both(scores_.mask.IsWhole(batch, {first_query_, first_query_ + kStripRows}, own_keys),
           is_ragged ? own_keys.end <= b_.Int(keys, kI32) : Value());
  b_.If(~is_whole, [&] {
    ChangePairs(scores, first_key, [&](Scope& scope, Value score, Value key) {
      const Value exists = is_ragged ? b_.LaneIndex({kI32, 2}) < b_.Int(keys, kI32) - key : Value();
      return Select(Both(scope(scores_.live), exists), score, kMinusInfinity);
    });
  });
}

// Unless it is stored, the largest score loses a NaN. The total keeps it, and +inf makes one.
Value OnlineSoftmax::Update(const Sums& products, Value first_key) const {
  Score(products, first_key);
  const Value scale = Scale(products);
  Mask(products, first_key);
  const Value before = largest_.Get();
  const Combine larger = [&](Value a, Value b) {
    return scores_.attention.statistics.empty() ? Max(a, b) : FoldCombine(FoldKind::kMax, a, b);
  };
  const Value largest = larger(before, FoldThreads(FoldRows(products, larger), larger) * scale);
  const Value shift = ShiftOf(largest);
  Exponentiate(products, scale, shift);
  const Value factors = ir::ExpOfNonPositive(before - shift);
  largest_.Set(largest);
  own_total_.Set(MulAdd(own_total_.Get(), factors, FoldRows(products, std::plus())));
  if (scores_.terms[scores_.weight].kind == TermKind::kResult) return factors;
  const Extent& keys = scores_.attention.scores.n;
  ChangePairs(products, first_key, [&](Scope& scope, Value each, Value key) {
    scope.DefineResult(scores_.attention.scores.epilogue.result, each);
    const Value weight = Convert(scope(scores_.weight), products.dtype());
    if (keys.KnownFactor() % products.columns() == 0) return weight;
    return Select(b_.LaneIndex({kI32, 2}) < b_.Int(keys, kI32) - key, weight, 0.0);
  });
  return factors;
}

Value OnlineSoftmax::Total() const { return FoldThreads(own_total_.Get(), std::plus()); }

Value ShiftOf(Value largest) { return Select(Eq(largest, kMinusInfinity), 0.0, largest); }

void ScaleRows(const Sums& sums, Value factors) {
  sums.Change([&](Value four) { return four * ForBothColumns(factors); });
}

}  // namespace kiln::cuda
