#include "kiln/codegen/generate/host/lanes.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/ir/math.h"

namespace kiln {
namespace {

// Costlier code has enough to do at once, and would spill.
constexpr int kMostPairedCost = 200;

int AtMost(int lanes, const Extent& length) {
  return IsBelow(length, lanes) ? std::bit_ceil(static_cast<uint64_t>(length.constant())) : lanes;
}

// Without AVX-512 a processor sees too few turns of a loop at once to overlap their long chains of
// arithmetic, such as polynomials. Two registers give it two chains in each turn.
bool HasLongChains(const Terms& terms, const Target& target, const FusedKernel& kernel) {
  const std::vector<TermId> roots = kernel.Roots();
  if (target.level >= 4 || terms.Cost(roots, AxisBit(kColumnSlot)) > kMostPairedCost) return false;
  bool has_function = false;
  terms.Walk(roots, [&](TermId id) {
    const Term& term = terms[id];
    const bool varies = (terms.AxesOf(id) & AxisBit(kColumnSlot)) != 0;
    const bool applies = term.kind == TermKind::kApply || term.kind == TermKind::kComplex;
    has_function |=
        varies && applies && ir::ElementwiseCost(term.op) >= ir::ElementwiseCost(Op::kExp);
    return varies;
  });
  return has_function;
}

// Without mask registers, LLVM packs and unpacks the comparisons of a pair of vectors at each step.
bool IsSlowInPairs(const Target& target, const FusedKernel& kernel) {
  const auto finds_position = [](const Stage* stage) {
    return stage->monoid == Monoid::kArgMin || stage->monoid == Monoid::kArgMax;
  };
  return target.level < 4 && std::ranges::any_of(kernel.Stages(), finds_position);
}

}  // namespace

int NativeLanes(const Terms& terms, const Target& target, const FusedKernel& kernel) {
  int widest = 1;
  terms.Walk(kernel.Roots(), [&](TermId id) {
    const Term& term = terms[id];
    const bool is_data = IsFloat(term.dtype) || term.kind == TermKind::kLoad;
    const bool varies =
        (terms.AxesOf(id) & AxisBit(kernel.layout.across_rows ? kRowSlot : kColumnSlot)) != 0;
    if (varies && term.kind != TermKind::kAxis) {
      widest = std::max(widest, std::min(SizeOf(term.dtype), is_data ? 8 : 4));
    }
    return true;
  });
  for (const Stage* stage : kernel.Stages()) {
    for (const TermId value : stage->values)
      widest = std::max(widest, std::min(SizeOf(terms[value].dtype), 4));
  }
  return target.vector_bytes() / widest;
}

int MapLanes(const Terms& terms, const Target& target, const FusedKernel& kernel,
             const Extent& length) {
  const int lanes = NativeLanes(terms, target, kernel);
  const bool takes_pairs = !IsBelow(length, 8 * lanes) && HasLongChains(terms, target, kernel);
  return takes_pairs ? 2 * lanes : AtMost(lanes, length);
}

int RowLanes(const Terms& terms, const Target& target, const FusedKernel& kernel) {
  int lanes = NativeLanes(terms, target, kernel);
  Extent longest;
  for (const Sweep& sweep : kernel.sweeps) {
    if (Nominal(sweep.length) > Nominal(longest)) longest = sweep.length;
  }
  // Two registers give a fold two chains of additions, and the latency of one hides the other's.
  const std::vector<const Stage*> stages = kernel.Stages();
  const bool folds = std::ranges::count(stages, Stage::Kind::kFold, &Stage::kind) > 0;
  const bool is_ordered = std::ranges::any_of(stages, &Stage::IsOrdered);
  const Extent run = RunAlong(terms, kernel, kColumnSlot, longest);
  const bool wants_pairs = (folds && !is_ordered) || HasLongChains(terms, target, kernel);
  if (wants_pairs && !IsSlowInPairs(target, kernel) && lanes < 64 && !IsBelow(longest, 8 * lanes) &&
      (run == longest || run.KnownFactor() % (2 * lanes) == 0)) {
    lanes *= 2;
  }
  return AtMost(lanes, longest);
}

int ColumnLanes(const Terms& terms, const PlanBuilder& plan, const FusedKernel& kernel) {
  const Target& target = plan.target();
  const int lanes = NativeLanes(terms, target, kernel);
  const int in_line = lanes * kLineBytes / target.vector_bytes();
  const bool takes_lines =
      !IsSlowInPairs(target, kernel) &&
      !IsBelow(RunAlong(terms, kernel, kRowSlot, kernel.rows()), 8 * in_line) &&
      std::ranges::all_of(MainAccesses(terms, plan, kernel),
                          [&](const Access& access) { return !HasAdjacentColumns(terms, access); });
  return takes_lines ? in_line : AtMost(lanes, kernel.rows());
}

bool HasAdjacentColumns(const Terms& terms, const Access& access) {
  const std::optional<Extent> stride = StrideAlong(terms, access.offset, kColumnSlot);
  return !stride || (*stride != 0 && IsBelow(*stride * access.bytes, kLineBytes));
}

}  // namespace kiln
