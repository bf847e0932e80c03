#include "kiln/codegen/product/cuda/online_softmax.h"

#include <array>
#include <limits>

#include "kiln/codegen/schedule/accesses.h"

namespace kiln::cuda {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

Value ForBothColumns(Value rows) { return ir::Shuffle({&rows, 1}, {0, 0, 1, 1}); }

// Folds each of a thread's two rows of the fragments.
Value FoldRows(const Sums& sums, Value (*combine)(ir::Operand, ir::Operand)) {
  Value four = sums.at(0, 0).Get();
  for (int i = 1; i < sums.fragments(); ++i) four = combine(four, sums.at(0, i).Get());
  return combine(ir::Shuffle({&four, 1}, {0, 2}), ir::Shuffle({&four, 1}, {1, 3}));
}

// Folds the four threads that share a row.
Value FoldThreads(Value rows, Value (*combine)(ir::Operand, ir::Operand)) {
  for (const int bit : {1, 2}) {
    rows = combine(rows, WarpShuffle(rows, LaneOfWarp(rows.builder()) ^ bit));
  }
  return rows;
}

}  // namespace

PairedScores::PairedScores(Terms& terms, PlanBuilder& plan, const Attention& attention)
    : terms(terms), attention(attention), mask(terms, attention) {
  Rewriter in_pairs(terms, {.axes = {{kNSlot, Chunked(terms, plan, attention.scores.n, 2)}}});
  unmasked = terms.Cast(in_pairs(mask.unmasked()), attention.scores.dtype);
  live = in_pairs(mask.live());
}

OnlineSoftmax::OnlineSoftmax(KernelBuilder& b, const PairedScores& scores, Value batch,
                             Value first_query)
    : b_(b),
      scores_(scores),
      batch_(batch),
      first_query_(first_query),
      largest_(b.Var(b.Constant({scores.attention.scores.dtype, 2}, kMinusInfinity))),
      own_total_(b.Var(b.Constant({scores.attention.scores.dtype, 2}, 0.0))) {}

void OnlineSoftmax::Score(const Sums& products, Value first_key) const {
  const Product& shape = scores_.attention.scores;
  const int keys = products.fragments() * kFragmentColumns;
  const Value query = first_query_ + (LaneOfWarp(b_) >> 2);
  const Value pair = (first_key >> 1) + (LaneOfWarp(b_) & 3);
  const bool is_ragged = shape.n.KnownFactor() % keys != 0;
  Scope tile(b_, scores_.terms, 2);
  tile.Bind(kBatchSlot, batch_);
  // Replaces each pair by what `change` makes of it, given its scope and its first key.
  const auto change_pairs = [&](const std::function<Value(Scope&, Value, Value)>& change) {
    std::array rows{tile.Nested(), tile.Nested()};
    for (const int half : {0, 1}) {
      rows[half].Bind(kMSlot, query, 8 * half);
      rows[half].Restrict(query + 8 * half < b_.Int(shape.m, kI32));
      rows[half].Hoist({&scores_.unmasked, 1});
    }
    for (int i = 0; i < products.fragments(); ++i) {
      std::array<Value, 2> halves;
      for (const int half : {0, 1}) {
        Scope scope = rows[half].Nested();
        scope.BindChunk(pair, 4 * i, is_ragged ? std::optional(shape.n) : std::nullopt);
        const Value own = Lanes(products.at(0, i).Get(), 2 * half, 2);
        halves[half] = Splat(change(scope, own, (pair + 4 * i) * 2), 2);
      }
      products.at(0, i).Set(ir::Concat(halves));
    }
  };
  change_pairs([&](Scope& scope, Value product, Value /*key*/) {
    scope.DefineResult(shape.epilogue.result, product);
    return scope(scores_.unmasked);
  });

  const Value end = b_.Int(shape.n, kI32);
  const Value is_whole = Both(scores_.mask.IsWhole(tile, {first_query_, first_query_ + kStripRows},
                                                   {first_key, first_key + keys}),
                              is_ragged ? first_key + keys <= end : Value());
  b_.If(~is_whole, [&] {
    change_pairs([&](Scope& scope, Value score, Value key) {
      const Value exists = is_ragged ? b_.LaneIndex({kI32, 2}) < end - key : Value();
      return Select(Both(scope(scores_.live), exists), score, kMinusInfinity);
    });
  });
}

// A NaN is lost to the largest score but not to the total, and +inf makes one.
Value OnlineSoftmax::Update(const Sums& products, Value first_key) const {
  Score(products, first_key);
  const Value before = largest_.Get();
  const Value largest = Max(before, FoldThreads(FoldRows(products, ir::Max), ir::Max));
  const Value shift = ShiftOf(largest);
  for (const ir::Variable& four : products.variables()) {
    four.Set(ir::ExpOfNonPositive(four.Get() - ForBothColumns(shift)));
  }
  const Value factors = ir::ExpOfNonPositive(before - shift);
  largest_.Set(largest);
  own_total_.Set(MulAdd(own_total_.Get(), factors, FoldRows(products, ir::operator+)));
  return factors;
}

Value OnlineSoftmax::Total() const { return FoldThreads(own_total_.Get(), ir::operator+); }

Value ShiftOf(Value largest) { return Select(Eq(largest, kMinusInfinity), 0.0, largest); }

void ScaleRows(const Sums& sums, Value factors) {
  for (const ir::Variable& four : sums.variables()) four.Set(four.Get() * ForBothColumns(factors));
}

}  // namespace kiln::cuda
