#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/scope.h"

// Matrix products and attention, as the schedules of both targets see them. An operand is a term,
// so its layout ops, casts and dequantization join its loads. No operand can fault. A symbolic
// extent may be 0 at launch.
namespace kiln {

// All batch axes count as one. These leave kChunkSlot and kLaneSlot free for vectorizing.
inline constexpr int kBatchSlot = 5;
inline constexpr int kMSlot = 6;
inline constexpr int kNSlot = 7;
inline constexpr int kKSlot = 8;
inline constexpr int kWidthSlot = 9;  // Along one of attention's values.

// An epilogue's fold sums runs of so many elements, along the slot that it names as folded.
inline constexpr int kSummedRun = 16;

// What becomes of each element of a result.
struct Epilogue {
  BufferId result = 0;  // Give the element to Scope::DefineResult under this name.
  // Over the result's slots. One stores the result itself, if need be. On a GPU some may be folds.
  std::vector<Stage> maps;
  std::vector<ValueId> nodes;  // For PlanBuilder::Launch.
  BufferId partner = 0;        // The name of the second result, if the product has a partner.
};

// Each matrix of the batch takes only a run of the rows or of the terms, and `count` of them in a
// row share that axis out. Groups of rows fill one matrix, whose rows past the last group are sums
// of nothing.
struct Groups {
  int slot = kMSlot;  // Or kKSlot.
  Extent count;       // At least 1.
  TermId ends = 0;    // An i64 over the batch, not yet checked.
};

// result[batch, m, n] is the sum over k of a[batch, m, k] * b[batch, k, n]. Trailing batch axes
// along which b does not vary are part of m.
struct Product {
  Extent batch;
  Extent m;
  Extent n;
  Extent k;
  DType dtype = kF32;  // Of a, b and the sum. It is never narrow: see Unwidened.
  TermId a = 0;
  TermId b = 0;
  Epilogue epilogue;
  std::optional<Groups> groups;
  // CUDA: another b, laid out alike. The epilogue has both results at hand, as a gate needs.
  std::optional<TermId> partner;
  // CUDA: a factor of each term, which is the same for kScaledTerms of them in a row. It may be 1.
  // Only with one may the operands be multiplied as fp8.
  std::optional<TermId> scale;
};

// Where attention stores, for each batch and m, its largest score or else the sum of
// exp(score - largest).
struct Statistic {
  Store store;
  bool is_largest = false;
};
// Takes a running softmax's final values over so many keys, and stores what the folds would have.
void WriteStatistics(Scope& scope, std::span<const Statistic> statistics, const Extent& keys,
                     ir::Value largest, ir::Value total);

// result[batch, m, width] is the sum over n of softmax(score)[batch, m, n] * values[batch, n,
// width]. A row of scores that holds NaN or +inf, or only -inf, gives NaN. With n = 0 the result is
// 0.
struct Attention {
  // Queries (a) times keys (b), without maps. Its result is what `score` reads as a kResult term.
  Product scores;
  TermId score = 0;  // Over batch, m and n. It may load, and it may fault.
  // A multiple of the softmax, which it reads as the same kResult term. Dropout makes them differ.
  TermId weight = 0;
  // The weights are rounded to this, before or after they are normalised. It is scores.dtype, which
  // is f32 or f64, or else narrow.
  DType weight_type = kF32;
  Extent width;
  TermId values = 0;
  Epilogue epilogue;
  std::vector<Statistic> statistics;
};

// Each result[batch, m, width] is the sum over n of weight[batch, m, n] * values[batch, n, width],
// where the weights follow from first products that are never stored. Attention's gradient is two
// such chains.
struct Chain {
  struct Second {
    TermId weight = 0;  // It reads the first products as kResult terms, and cannot fault.
    TermId values = 0;
    Epilogue epilogue;
  };

  std::vector<Product> firsts;  // Without maps. They differ only in their operands and k.
  Extent width;
  std::vector<Second> seconds;
};

inline bool IsExponential(const Term& term) {
  return term.kind == TermKind::kSoftExp || (term.kind == TermKind::kApply && term.op == Op::kExp);
}

// The term under any casts that only widen it, such as bf16 to f32 or i8 to i32.
TermId Unwidened(const Terms& terms, TermId term);

// Launches a kernel that writes `value` to a dense temporary, and gives the load of it. `axes` are
// the temporary's, outermost first. Those along which the value does not vary take no room.
struct SlotExtent {
  int slot = 0;
  Extent extent;
};
TermId StoreOperand(Launcher& launcher, TermId value, std::span<const SlotExtent> axes);

// Each target's schedules. `Takes` is asked during lowering, when there is no epilogue yet, and a
// refusal leaves an ordinary fold, or two products and a softmax. By the time of `Schedule`, a
// costly operand may have become a plain load, and time a part of the batch or of m. The launcher
// has been flushed, so a schedule adds its launches to the plan itself.
bool HostTakes(const Terms& terms, const Product& product);
bool HostTakes(const Terms& terms, const Attention& attention);
bool HostTakes(const Terms& terms, const Chain& chain);
void ScheduleOnHost(Launcher& launcher, const Product& product);
void ScheduleOnHost(Launcher& launcher, const Chain& chain);
void ScheduleOnHost(Launcher& launcher, const Attention& attention);

bool CudaTakes(Terms& terms, PlanBuilder& plan, const Product& product);
bool CudaTakes(Terms& terms, PlanBuilder& plan, const Attention& attention);
bool CudaTakes(Terms& terms, PlanBuilder& plan, const Chain& chain);
void ScheduleOnCuda(Launcher& launcher, const Product& product);
void ScheduleOnCuda(Launcher& launcher, const Chain& chain);
void ScheduleOnCuda(Launcher& launcher, const Attention& attention);

}  // namespace kiln
