#include "kiln/codegen/choose/rewrites.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>

#include "kiln/base/machine.h"
#include "kiln/codegen/memory_order.h"
#include "kiln/codegen/product/algorithms.h"

namespace kiln {
namespace {

constexpr int64_t kLongestQuickChain = 256;

// Sizes are counted in elements of this many bytes.
constexpr int kWordBytes = 4;
constexpr int64_t kWordsPerLine = kLineBytes / kWordBytes;

// The longest row that is still at hand for a second sweep: in a block's registers, or beside the
// other operands and results in a core's own cache.
int64_t LongestHeldRow(const Target& target) {
  if (target.is_cuda()) return kRegistersPerMultiprocessor / 4;
  return target.cpu().l2_bytes / 4 / kWordBytes - 1;
}

// As many independent chains as hide the latency of each other's steps.
int64_t EnoughChains(const Target& target) {
  if (!target.is_cuda()) return 4 * kWordsPerLine;
  return std::bit_floor(static_cast<uint32_t>(target.gpu().multiprocessors * 2 * kWarpSize));
}

// The extent's usual size. A symbol without a hint may be a batch, and is not taken to be large.
double ModestSize(const PlanBuilder& plan, const Extent& extent) {
  constexpr double kSymbol = 128;
  if (const std::optional<int64_t> usual = plan.Usual(extent)) return static_cast<double>(*usual);
  auto size = static_cast<double>(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    size += static_cast<double>(coefficient) * std::pow(kSymbol, symbols.size());
  }
  return size;
}

// Whether more of what the stage loads lies next to itself along the axis than not.
bool RunsAlong(const Terms& terms, const PlanBuilder& plan, const Stage& stage, int slot) {
  double balance = 0;
  for (const TermId load : terms.Find(stage.values, TermKind::kLoad)) {
    const std::optional<Extent> stride = StrideAlong(terms, terms[load].index, slot);
    if (stride == 0) continue;
    const double size = Nominal(CountAlong(stage.shape, terms.AxesOf(load))) *
                        SizeOf(plan.ElementType(terms[load].id));
    balance += stride == 1 || stride == -1 ? size : -size;
  }
  return balance > 0;
}

}  // namespace

bool IsLongFold(const Terms& terms, const PlanBuilder& plan, const Stage& fold) {
  // With lanes across the rows, each holds a column of its own.
  constexpr int64_t kLongestHeldColumn = 512;
  if (AxesToFoldFirst(terms, plan, fold) != 0) return true;
  const int last = static_cast<int>(fold.shape.size()) - 1;
  // The last axis of a transposed tensor is not the innermost in memory.
  const bool is_innermost =
      std::bit_width(fold.folded) == last + 1 &&
      ScatteredBytes(terms, plan, {.shape = fold.shape, .values = fold.values},
                     terms.AxesOf(fold.values[0]), last) == 0;
  const int64_t longest = is_innermost ? LongestHeldRow(plan.target()) : kLongestHeldColumn;
  const std::optional<int64_t> count = plan.Usual(CountAlong(fold.shape, fold.folded));
  return count ? *count > longest : plan.target().is_cuda() || !is_innermost;
}

// The host would rather read a row once more than take each exponential twice.
bool PrefersOnlineSoftmax(const Terms& terms, const PlanBuilder& plan, const Stage& maximum) {
  return plan.target().is_cuda() && IsLongFold(terms, plan, maximum);
}

// Scores that are no larger than their operands cost little to store.
bool IsWorthChaining(const PlanBuilder& plan, const Stage& chain) {
  const int keys = std::countr_zero(chain.folded);
  const int64_t width = plan.Usual(chain.shape[keys - 1]).value_or(1);
  return !plan.IsUsuallyBelow(chain.shape[keys], width) &&
         !plan.IsUsuallyBelow(chain.shape[keys - 2], width);
}

bool IsBoundByNeighbours(const Terms& terms, const PlanBuilder& plan, const Stage& product) {
  return plan.target().is_cuda() &&
         std::ranges::all_of(std::span(product.values).first(2), [&](TermId operand) {
           return IsNarrow(terms[Narrowest(terms, operand)].dtype);
         });
}

bool HasPairedProducts(const Target& target) { return target.is_cuda() && target.level == 90; }

// Smaller results are still in the cache for a kernel that follows, or take another kind of kernel.
bool SumsInEpilogue(const Terms& terms, const PlanBuilder& plan, const Stage& stage) {
  constexpr int64_t kShortestSide = 128;
  const ProductAlgorithm* product = ProductAlgorithm::Of(stage);
  if (!product || !HasPairedProducts(plan.target()) || !IsNarrow(product->node_type)) return false;
  const auto is_long = [](const Extent& x) { return !IsBelow(x, kShortestSide); };
  return IsBoundByNeighbours(terms, plan, stage) && ElementCount(stage.shape).IsConstant() &&
         std::ranges::all_of(std::span(stage.shape).last(3).first(2), is_long);
}

// The products, or else the stores, hide only so many instructions for each element.
bool HasTimeToSum(const Terms& terms, const Stage& product, std::span<const TermId> epilogue) {
  constexpr int kCostOfSumming = 8;
  constexpr int64_t kTermsPerInstruction = 32;
  constexpr int64_t kHiddenByStores = 28;
  return terms.Cost(epilogue) + kCostOfSumming <=
         std::max(product.shape.back().constant() / kTermsPerInstruction, kHiddenByStores);
}

// A chain of dependent steps does the least work, but needs enough chains, side by side in memory.
bool PrefersScan(const Terms& terms, const PlanBuilder& plan, const Stage& scan) {
  const int time = std::countr_zero(scan.folded);
  const Extent& steps = scan.shape[time];
  const Extent chains = CountAlong(scan.shape, ~scan.folded);
  if (chains != 1 && RunsAlong(terms, plan, scan, time)) return true;
  // A scan is never much slower, so it also serves where a symbol may leave next to no chains.
  const bool may_be_few = plan.Usual(chains)
                              ? plan.IsUsuallyBelow(chains, EnoughChains(plan.target()))
                              : chains.KnownFactor() < 2 * kWarpSize;
  return may_be_few && !plan.IsUsuallyBelow(steps, kLongestQuickChain + 1);
}

// It counts the bytes of each element and step. A stored state is written once and read once, and
// a loop that runs again reads again whatever is as large.
bool AreWorthRunning(const Terms& terms, const PlanBuilder& plan,
                     std::span<const std::pair<steps::Loop, steps::Tiling>> loops) {
  std::map<BufferId, int> states;
  std::set<BufferId> seen;
  double extra = 0;
  for (const auto& [loop, tiling] : loops) {
    // Few and long chains are better off as scans.
    const double usual = ModestSize(plan, CountAlong(loop.shape, ~AxisBit(steps::kTime)));
    if (!loop.HasSharedFolds() && usual < static_cast<double>(EnoughChains(plan.target())) &&
        !plan.IsUsuallyBelow(loop.shape[steps::kTime], kLongestQuickChain + 1)) {
      return false;
    }
    std::vector<TermId> checkpointed;
    for (const steps::Loop::Carry& carry : loop.carries) {
      const int bytes = states[carry.name] = SizeOf(terms[carry.next].dtype);
      if (!loop.IsTwoWay() || carry.is_reversed) continue;
      checkpointed.push_back(carry.next);
      extra += 2.0 * bytes / tiling.interval;
    }
    for (const std::vector<TermId>& roots : {checkpointed, loop.StepRoots()}) {
      for (const TermId load : FullLoads(terms, loop.shape, roots)) {
        if (!seen.insert(terms[load].id).second) extra += SizeOf(terms[load].dtype);
      }
    }
  }
  for (const auto& [name, bytes] : states) extra -= 2 * bytes;
  return extra < 0;
}

ArgFoldTypes ArgFoldTypesFor(const Target& target, DType value, const Extent& length) {
  const DType position = (INT32_MAX - length).IsNonNegative() ? kI32 : kI64;
  if (target.is_cuda() || target.cpu().has_masks) return {value, position};
  // Without mask registers, a comparison selects cheaply only among lanes of its own width.
  if (SizeOf(value) == 8) return {value, kI64};
  return {SizeOf(value) < 4 && IsInteger(value) ? kI32 : value, position};
}

std::vector<TermId> LoadsToTranspose(const Terms& terms, const PlanBuilder& plan,
                                     const Stage& stage) {
  // So few stay in the cache, in whatever order they are read.
  constexpr int64_t kCachedElements = 1 << 18;
  const Extent count = ElementCount(stage.shape);
  if (stage.kind != Stage::Kind::kFold || plan.IsUsuallyBelow(count, kCachedElements)) return {};
  std::vector<TermId> stray = TurnedLoads(terms, stage.shape, stage.values);
  const int last = std::bit_width(AxesIn(stage.shape)) - 1;
  // A load that is not turned may still lie otherwise, as that of a pooled image does.
  const auto is_in_order = [&](TermId load) {
    const std::optional<Extent> stride = StrideAlong(terms, terms[load].index, last);
    return stride && *stride != 0 && IsBelow(*stride, kShortestTransposedSide);
  };
  if (std::ranges::none_of(FullLoads(terms, stage.shape, stage.values), is_in_order)) return {};
  // A copy of overlapping windows would be far larger than their tensor.
  std::erase_if(stray, [&](TermId load) {
    const BufferId buffer = terms[load].id;
    return !plan.IsInput(buffer) || !(plan.ElementsOf(buffer) - count).IsNonNegative();
  });
  return stray;
}

AxisSet AxesToFoldFirst(const Terms& terms, const PlanBuilder& plan, const Stage& fold) {
  // With fewer, the partial results are not much smaller than the input.
  constexpr int64_t kFewestOuter = 16;
  const Shape& shape = fold.shape;
  const AxisSet folded = fold.folded & AxesIn(shape);
  if (std::popcount(folded) < 2) return 0;
  const std::vector<int> order = MemoryOrder(terms, shape, fold.values);
  AxisSet inner = 0;
  for (const int slot : order) {
    if ((folded & AxisBit(slot)) == 0) break;
    inner |= AxisBit(slot);
  }
  if (inner == 0) return 0;
  const auto would_gather = [&](const Extent& run) {
    return !plan.target().is_cuda() && run.KnownFactor() % kWordsPerLine != 0 &&
           !IsBelow(run, kWordsPerLine);
  };

  // A kept axis parts the folded ones, as an image's channels do.
  if (const AxisSet outer = folded & ~inner) {
    const Extent run = CountAlong(shape, inner);
    if (IsBelow(run, kShortestRun) && !plan.IsUsuallyBelow(CountAlong(shape, outer), kFewestOuter))
      return outer;
    return would_gather(run) ? inner : 0;
  }
  // A fold of many rows that uses a result for each, as a loss does, can join the kernel of those.
  const AxisSet columns = AxisBit(order[0]);
  if (IsBelow(shape[order[0]], kShortestRun)) return 0;
  const bool has_row_values =
      std::ranges::any_of(terms.Find(fold.values, TermKind::kLoad), [&](TermId load) {
        const AxisSet axes = terms.AxesOf(load) & inner;
        return axes != 0 && (axes & columns) == 0 &&
               (!plan.IsInput(terms[load].id) || would_gather(shape[order[0]]));
      });
  return has_row_values ? columns : 0;
}

bool PrefersOneCopy(const Terms& terms, const PlanBuilder& plan, const Stage& copies,
                    const Stage& next) {
  constexpr size_t kMostPieces = 16;
  constexpr int kLargestCost = 200;
  const Store& store = next.stores[0];
  Extent run = 1;
  for (size_t slot = next.shape.size(); slot-- > 0;) {
    if (StrideAlong(terms, store.offset, slot) == run) run *= next.shape[slot];
  }
  const int64_t long_run = plan.target().is_cuda() ? 4 * kSectorBytes : 16 * kLineBytes;
  return copies.values.size() < kMostPieces &&
         IsBelow(run * SizeOf(plan.ElementType(store.buffer)), long_run) &&
         terms.Cost(copies.values) + terms.Cost(next.values) <= kLargestCost;
}

}  // namespace kiln
