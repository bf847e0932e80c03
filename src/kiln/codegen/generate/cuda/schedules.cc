// Picks a CUDA schedule, and the variants that a launch chooses between.

#include "kiln/codegen/generate/cuda/schedules.h"

#include <utility>

#include "kiln/codegen/generate/cuda/team.h"
#include "kiln/codegen/generate/cuda/tiling_rules.h"
#include "kiln/codegen/generate/split_scan.h"

namespace kiln {
namespace {

// Maps are one long row, unless vectors would straddle rows that are long themselves.
FusedKernel WithSweep(Terms& terms, const FusedKernel& kernel) {
  constexpr int64_t kShortestOwnRow = 4096;
  if (!kernel.sweeps.empty()) return kernel;
  const Extent run = RunAlong(terms, kernel, kRowSlot, kernel.rows());
  const bool keeps_rows =
      run.IsConstant() && run.constant() >= kShortestOwnRow && run.constant() % 8 != 0;
  return AsRowsOf(terms, kernel, keeps_rows ? run : kernel.rows());
}

// `team` serves rows whose length is a symbol.
Job JobFor(Launcher& launcher, const FusedKernel& original, int team) {
  if (original.sweeps.empty()) {
    if (const auto transposition = FindTransposition(launcher.terms, launcher.plan, original)) {
      return CudaTranspose(launcher, *transposition);
    }
  }
  FusedKernel kernel = WithSweep(launcher.terms, original);
  const TilingRules rules(launcher, kernel);
  if (kernel.layout.across_rows) return CudaColumns(launcher, kernel, rules.ForColumns());
  if (!original.sweeps.empty()) return CudaRows(launcher, kernel, rules.ForRows(team));
  const RowTiling tiling = rules.ForMap();
  SplitInto(launcher.plan, kernel, tiling.round_length());
  return CudaRows(launcher, kernel, tiling);
}

// Adds the kernel for the launches at which `is_chosen` is 1.
void AddVariant(Launcher& launcher, const FusedKernel& kernel, const Extent& is_chosen) {
  constexpr int64_t kLongestForAWarp = 2048;
  const auto add = [&](int team, const Extent& is_used) {
    Job job = JobFor(launcher, kernel, team);
    job.tasks *= is_used;
    job.runs_alone = is_used != 1;
    launcher.Add(std::move(job), kernel);
  };
  const Layout& layout = kernel.layout;
  if (kernel.sweeps.empty() || layout.across_rows || layout.is_split ||
      kernel.sweeps[0].length.IsConstant() || kernel.rows() == 1) {
    return add(TilingRules::kBlockThreads, is_chosen);
  }
  const Extent is_short = launcher.plan.LessEqual(kernel.sweeps[0].length, kLongestForAWarp);
  add(kWarpSize, is_chosen * is_short);
  add(TilingRules::kBlockThreads, is_chosen * (1 - is_short));
}

// The symbols that could be why rows are misaligned, innermost first.
std::vector<SymbolId> InnerSymbols(const FusedKernel& kernel) {
  Shape extents = kernel.row_shape;
  for (const Sweep& sweep : kernel.sweeps) {
    extents.insert(kernel.layout.across_rows ? extents.begin() : extents.end(), sweep.length);
  }
  std::vector<SymbolId> symbols;
  for (auto extent = extents.rbegin(); extent != extents.rend() && symbols.size() < 2; ++extent) {
    if (!extent->IsConstant()) symbols.push_back(extent->terms()[0].symbols.back());
  }
  return symbols;
}

}  // namespace

void ScheduleForCuda(Launcher& launcher, const FusedKernel& kernel) {
  Terms& terms = launcher.terms;
  PlanBuilder& plan = launcher.plan;
  const FusedKernel swept = WithSweep(terms, kernel);
  const TilingRules rules(launcher, swept);
  const int lanes = rules.AlignedLanes();
  Extent is_general = 1;
  // Where only a symbol stands in the way of wide accesses, a variant serves its usual values.
  for (const SymbolId symbol :
       lanes < rules.widest_lanes() ? InnerSymbols(kernel) : std::vector<SymbolId>()) {
    const Extent multiple =
        plan.FloorDiv(Extent::Symbol(symbol), rules.widest_lanes()) * rules.widest_lanes();
    FusedKernel aligned = kernel;
    Substitute(terms, aligned, {.symbols = {{symbol, multiple}}});
    if (TilingRules(launcher, WithSweep(terms, aligned)).AlignedLanes() <= lanes) continue;
    const Extent is_multiple = plan.LessEqual(Extent::Symbol(symbol), multiple);
    AddVariant(launcher, aligned, is_multiple);
    is_general = 1 - is_multiple;
    break;
  }
  AddVariant(launcher, kernel, is_general);
}

void ScheduleChainedScan(Launcher& launcher, FusedKernel kernel) {
  launcher.Flush();
  std::vector<std::vector<TermId>> initials =
      AddSweepOfTotals(launcher.terms, launcher.plan, kernel);
  std::vector<Chain> chains;
  for (const Stage& total : kernel.sweeps[0].stages) {
    std::vector<DType> dtypes;
    dtypes.reserve(total.values.size());
    for (const TermId value : total.values) dtypes.push_back(launcher.terms[value].dtype);
    const LookBack look_back(launcher.plan, total.monoid, dtypes, kernel.rows(),
                             kernel.layout.parts);
    chains.push_back({look_back, std::move(initials[chains.size()])});
  }
  Job job =
      CudaRows(launcher, kernel, TilingRules(launcher, kernel).ForChainedScan(), std::move(chains));
  job.runs_alone = true;
  launcher.Add(std::move(job), kernel);
}

}  // namespace kiln
