#include "kiln/codegen/generate/split.h"

#include <algorithm>
#include <set>
#include <utility>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/look_back.h"
#include "kiln/codegen/generate/maps.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

std::set<BufferId> ResultsUnder(const Terms& terms, std::span<const TermId> roots) {
  std::set<BufferId> buffers;
  for (const TermId result : terms.Find(roots, TermKind::kResult)) buffers.insert(terms[result].id);
  return buffers;
}

bool TakesPrefixes(const Terms& terms, const Stage& scan, const Sweep& sweep) {
  const std::set<BufferId> results = ResultsUnder(terms, scan.values);
  return std::ranges::any_of(sweep.stages, [&](const Stage& other) {
    return std::ranges::any_of(other.stores, [&](auto& x) { return results.contains(x.buffer); });
  });
}

// Results that the kernel no longer makes itself are loaded.
void ReloadResults(Terms& terms, FusedKernel& kernel) {
  std::set<BufferId> own;
  for (const Stage* stage : kernel.Stages()) {
    for (const Store& store : stage->Writes()) own.insert(store.buffer);
  }
  Substitution loads;
  for (const TermId id : terms.Find(kernel.Roots(), TermKind::kResult)) {
    const Term& result = terms[id];
    if (!own.contains(result.id))
      loads.terms[id] = terms.Load(result.id, result.dtype, result.index);
  }
  if (!loads.terms.empty()) Substitute(terms, kernel, loads);
}

// Takes the folds of the rows and the column stages, as a kernel whose rows are the columns.
FusedKernel Transposed(Terms& terms, const FusedKernel& kernel) {
  FusedKernel turned{.sweeps = {{.length = kernel.rows()}}, .row_stages = kernel.column_stages};
  for (const Sweep& sweep : kernel.sweeps) {
    for (Stage stage : sweep.stages) {
      if (!FoldsRows(stage)) continue;
      stage.folded = AxisBit(kColumnSlot);
      turned.row_shape = {sweep.length};
      turned.sweeps[0].stages.push_back(std::move(stage));
    }
  }
  Substitute(terms, turned,
             {.axes = {{kRowSlot, terms.Axis(kColumnSlot, kernel.rows())},
                       {kColumnSlot, terms.Axis(kRowSlot, turned.rows())}}});
  return turned;
}

// `count` partial results for each of `lines`.
struct Partials {
  Extent lines;
  Extent count;
  bool are_across;  // Whether those of neighbouring lines are neighbours.

  Index At(const Index& line, const Index& part) const {
    return are_across ? part * lines + line : line * count + part;
  }
};

class Splitter {
 public:
  Splitter(Terms& terms, PlanBuilder& plan, const KernelSchedule& schedule)
      : terms_(terms), plan_(plan), schedule_(schedule) {}

  // Each task folds some of the rows.
  std::vector<Piece> SplitRows(FusedKernel kernel) {
    FusedKernel finish = Transposed(terms_, kernel);
    kernel.column_stages.clear();
    const Partials partials{finish.rows(), PartialRows(kernel.rows()), /*are_across=*/true};
    kernel.parts.count = finish.sweeps[0].length = partials.count;
    auto combine = finish.sweeps[0].stages.begin();
    for (Stage* fold : kernel.Stages()) {
      if (FoldsRows(*fold)) Redirect(*fold, kColumnSlot, partials, *combine++);
    }
    return {{std::move(kernel), true}, {std::move(finish)}};
  }

  // The sweeps of each level run in parts, and then one kernel finishes all their folds.
  std::vector<Piece> SplitColumns(FusedKernel kernel) {
    std::set<BufferId> awaited = ResultsUnder(terms_, kernel.Roots());
    for (Stage* stage : kernel.Stages()) {
      for (Store& total : stage->totals) total.needed |= awaited.contains(total.buffer);
    }
    FusedKernel finish{.row_shape = kernel.row_shape};
    for (size_t i = 0; i < kernel.sweeps.size(); ++i) {
      const Sweep& sweep = kernel.sweeps[i];
      if (IsBelow(sweep.length, int64_t{schedule_.part} * schedule_.interleave + 1)) {
        finish.sweeps.push_back(sweep);
      } else {
        SplitSweep({.row_shape = kernel.row_shape, .sweeps = {sweep}}, finish);
      }
      for (const Stage& stage : sweep.stages) {
        for (const Store& total : stage.totals) awaited.erase(total.buffer);
      }
      if (i + 1 < kernel.sweeps.size() && kernel.sweeps[i + 1].level == sweep.level) continue;
      std::erase_if(kernel.row_stages, [&](const Stage& map) {
        const auto waits = [&](BufferId buffer) { return awaited.contains(buffer); };
        if (std::ranges::any_of(ResultsUnder(terms_, map.Roots()), waits)) return false;
        finish.row_stages.push_back(map);
        return true;
      });
      Add(std::exchange(finish, {.row_shape = kernel.row_shape}), /*has_schedule=*/false);
    }
    return std::move(pieces_);
  }

 private:
  void Add(FusedKernel kernel, bool has_schedule) {
    ReloadResults(terms_, kernel);
    if (!kernel.Stages().empty()) pieces_.push_back({std::move(kernel), has_schedule});
  }

  Extent PartialRows(const Extent& rows) const {
    const auto between = [&](const Extent& n, int most) {
      return plan_.Max(plan_.Min(n, most), 1);
    };
    if (const auto* host = std::get_if<HostRowSweep>(&schedule_.loops)) {
      return between(plan_.FloorDiv(rows, host->rows), plan_.target().cpu().cores);
    }
    // A warp combines the totals of its teams itself.
    const RowSweep& sweep = std::get<RowSweep>(schedule_.loops);
    const int most = ResidentClusters(plan_.target().gpu(), sweep);
    return between(plan_.CeilDiv(rows, sweep.block / sweep.team), most) *
           (sweep.block / std::max(sweep.team, kWarpSize));
  }

  // Makes `fold` store partial results for the lines in `slot`, and `combine` take them.
  void Redirect(Stage& fold, int slot, const Partials& partials, Stage& combine) {
    const Point point = terms_.Axes({partials.lines, partials.count});
    for (size_t i = 0; i < fold.totals.size(); ++i) {
      const DType dtype = plan_.ElementType(fold.totals[i].buffer);
      const BufferId buffer = plan_.AddTemporary(dtype, partials.lines * partials.count);
      combine.values[i] = terms_.Load(buffer, dtype, partials.At(point[0], point[1]));
      fold.totals[i] = {buffer, partials.At(terms_.Axis(slot, partials.lines),
                                            terms_.Axis(kPartSlot, partials.count))};
    }
  }

  void RedirectFolds(FusedKernel& kernel, const Extent& count, FusedKernel& finish) {
    Sweep combines{.length = count};
    for (Stage& fold : kernel.sweeps[0].stages) {
      if (fold.kind != Stage::Kind::kFold) continue;
      Redirect(fold, kRowSlot, {kernel.rows(), count, schedule_.is_across_rows()},
               combines.stages.emplace_back(fold));
    }
    if (!combines.stages.empty()) finish.sweeps.push_back(std::move(combines));
  }

  void SplitSweep(FusedKernel kernel, FusedKernel& finish) {
    ReloadResults(terms_, kernel);
    const std::vector<Stage>& stages = kernel.sweeps[0].stages;
    if (std::ranges::count(stages, Stage::Kind::kMap, &Stage::kind) == std::ssize(stages)) {
      return Add(AsMaps(terms_, kernel), /*has_schedule=*/false);
    }
    if (schedule_.interleave > 1) return Interleave(std::move(kernel), finish);
    CutIntoParts(plan_, kernel, schedule_);
    RedirectFolds(kernel, kernel.parts.count, finish);
    if (!ScansInOnePass(schedule_, HasChainedScans(terms_, kernel.sweeps[0]))) AddCarries(kernel);
    Add(std::move(kernel), /*has_schedule=*/true);
  }

  // Column c * ways + w of a run of rows becomes column c of that run's copy number w. The columns
  // that are left over give one more partial result.
  void Interleave(FusedKernel kernel, FusedKernel& finish) {
    const int ways = schedule_.interleave;
    const Extent rows = kernel.rows();
    const Extent run = RunAlong(terms_, kernel, kRowSlot, rows);
    const Extent length = plan_.FloorDiv(kernel.sweeps[0].length, ways);
    const Extent rest = kernel.sweeps[0].length - length * ways;
    const Extent parts = plan_.Max(plan_.CeilDiv(length, schedule_.part), 1);
    RedirectFolds(kernel, parts * ways + (rest == 0 ? 0 : 1), finish);

    FusedKernel last = kernel;
    const Extent runs = *DivideExactly(rows, run);
    const Point digits = terms_.Digits(terms_.Axis(kRowSlot, rows * ways), {runs, ways, run});
    Substitute(terms_, kernel,
               {.axes = {{kRowSlot, digits[0] * run + digits[2]},
                         {kColumnSlot, terms_.Axis(kColumnSlot, length) * ways + digits[1]},
                         {kPartSlot, terms_.Axis(kPartSlot, parts) * ways + digits[1]}}});
    kernel.row_shape = {runs, run * ways};
    kernel.sweeps[0].length = length;
    kernel.parts = {.count = parts, .length = schedule_.part, .are_interleaved = true};
    Add(std::move(kernel), /*has_schedule=*/true);
    if (rest == 0) return;
    Substitute(terms_, last,
               {.axes = {{kColumnSlot, terms_.Axis(kColumnSlot, rest) + length * ways},
                         {kPartSlot, parts * ways}}});
    last.sweeps[0].length = rest;
    Add(std::move(last), /*has_schedule=*/false);
  }

  // For each scan, one kernel finds the total of each part and another scans those. The parts then
  // start from what came before them.
  void AddCarries(FusedKernel& kernel) {
    Sweep& sweep = kernel.sweeps[0];
    const Partials partials{kernel.rows(), kernel.parts.count, schedule_.is_across_rows()};
    const Index row = terms_.Axis(kRowSlot, partials.lines);
    std::vector<Stage> earlier;
    for (Stage& scan : sweep.stages) {
      if (!scan.IsOrdered()) continue;
      kernel.parts.are_shared = true;
      FusedKernel totals = kernel;
      std::vector<Stage>& stages = totals.sweeps[0].stages;
      stages = TakesPrefixes(terms_, scan, sweep) ? earlier : std::vector<Stage>();
      Stage carry = scan;
      carry.exclusive = true;
      Redirect(stages.emplace_back(TotalOf(scan)), kRowSlot, partials, carry);
      scan.initial.clear();
      for (size_t i = 0; i < scan.values.size(); ++i) {
        const DType dtype = terms_[scan.values[i]].dtype;
        const BufferId carries = plan_.AddTemporary(dtype, partials.lines * partials.count);
        carry.stores[i] = {carries, partials.At(row, terms_.Axis(kColumnSlot, partials.count))};
        scan.initial.push_back(
            terms_.Load(carries, dtype, partials.At(row, terms_.Axis(kPartSlot, partials.count))));
        scan.totals[i].needed = false;
      }
      Add(std::move(totals), /*has_schedule=*/true);
      Add({.row_shape = kernel.row_shape, .sweeps = {{partials.count, sweep.reverse, {carry}}}},
          /*has_schedule=*/false);
      for (Store& store : earlier.emplace_back(scan).stores) store.needed = false;
    }
  }

  Terms& terms_;
  PlanBuilder& plan_;
  const KernelSchedule& schedule_;
  std::vector<Piece> pieces_;
};

}  // namespace

std::vector<Piece> Split(Terms& terms, PlanBuilder& plan, FusedKernel kernel,
                         const KernelSchedule& schedule) {
  if (std::holds_alternative<Apart>(schedule.loops)) {
    std::vector<FusedKernel> halves = Halves(terms, std::move(kernel));
    return {{std::move(halves[0])}, {std::move(halves[1])}};
  }
  Splitter splitter(terms, plan, schedule);
  if (HasFoldOfRows(kernel)) return splitter.SplitRows(std::move(kernel));
  if (schedule.part != 0) return splitter.SplitColumns(std::move(kernel));
  return {{std::move(kernel), true}};
}

std::vector<FusedKernel> Halves(Terms& terms, FusedKernel kernel) {
  FusedKernel columns = Transposed(terms, kernel);
  const std::set<BufferId> results = ResultsUnder(terms, RootsOf(columns.sweeps[0].stages));
  ReloadResults(terms, columns);
  kernel.column_stages.clear();
  for (Sweep& sweep : kernel.sweeps) std::erase_if(sweep.stages, FoldsRows);
  std::erase_if(kernel.sweeps, [](const Sweep& sweep) { return sweep.stages.empty(); });
  for (Stage* stage : kernel.Stages()) {
    for (Store& store : stage->stores) store.needed |= results.contains(store.buffer);
    for (Store& store : stage->totals) store.needed |= results.contains(store.buffer);
  }
  // The other half may overwrite an input, unless this one needs its results. See AllowAliases.
  if (results.empty()) return {std::move(columns), std::move(kernel)};
  return {std::move(kernel), std::move(columns)};
}

void CutIntoParts(PlanBuilder& plan, FusedKernel& kernel, const KernelSchedule& schedule) {
  const int64_t length = schedule.part;
  const Extent& columns = kernel.sweeps[0].length;
  const bool may_shift = !schedule.is_across_rows() && kernel.rows() != 1 &&
                         columns.KnownFactor() % ir::kMostLanes != 0;
  const Extent count = plan.CeilDiv(columns + (may_shift ? ir::kMostLanes - 1 : 0), length);
  // Even an empty row has totals.
  const auto is_map = [](const Stage* stage) { return stage->kind == Stage::Kind::kMap; };
  kernel.parts = {std::ranges::all_of(kernel.Stages(), is_map) ? count : plan.Max(count, 1),
                  length};
}

int ResidentClusters(const Gpu& gpu, const RowSweep& sweep) {
  // A cluster stays within one group of multiprocessors, and the groups come in odd sizes.
  const int usable = sweep.cluster > 2 ? gpu.multiprocessors * 7 / 8 : gpu.multiprocessors;
  return std::max(usable * sweep.residents / sweep.cluster, 1);
}

bool ScansInOnePass(const KernelSchedule& schedule, bool has_chained_scans) {
  const auto* sweep = std::get_if<RowSweep>(&schedule.loops);
  return sweep != nullptr && sweep->team >= LookBack::kFewestThreads && !has_chained_scans;
}

bool HasChainedScans(const Terms& terms, const Sweep& sweep) {
  return std::ranges::any_of(sweep.stages, [&](const Stage& stage) {
    return stage.IsOrdered() && TakesPrefixes(terms, stage, sweep);
  });
}

Stage TotalOf(Stage scan) {
  if (scan.monoid != Monoid::kAffine) scan.kind = Stage::Kind::kFold;
  scan.stores.clear();
  scan.initial.clear();
  return scan;
}

}  // namespace kiln
