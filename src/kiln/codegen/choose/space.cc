#include "kiln/codegen/choose/space.h"

#include "kiln/base/error.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/maps.h"
#include "kiln/codegen/generate/split.h"
#include "kiln/codegen/generate/sweep_state.h"
#include "kiln/codegen/memory_order.h"

namespace kiln {
namespace {

constexpr int64_t kLargestUnrolledCost = 600;

// Unrolls the outer axis along which the most work repeats, as a resize's does for each channel.
std::optional<KernelSchedule> SharingView(Terms& terms, const FusedKernel& maps) {
  constexpr int kMostCopies = 7;
  const int last = static_cast<int>(maps.row_shape.size()) - 1;
  const std::vector<TermId> roots = RootsOf(MapsOver(terms, maps, maps.row_shape));
  const int cost = terms.Cost(roots, AxisBit(last));
  std::optional<KernelSchedule> best;
  int most_saved = cost / 4;
  for (int axis = 0; axis < last; ++axis) {
    const int own = terms.Cost(roots, AxisBit(axis) | AxisBit(last));
    for (int copies = 2; copies <= kMostCopies && int64_t{copies} * own <= kLargestUnrolledCost;
         ++copies) {
      const int saved = (cost - own) * (copies - 1) / copies;
      if (saved <= most_saved || !DivideExactly(maps.row_shape[axis], copies)) continue;
      most_saved = saved;
      best = {.unrolled_axis = axis + 1, .copies = copies};
    }
  }
  return best;
}

bool HasSameView(const KernelSchedule& a, const KernelSchedule& b) {
  return a.unrolled_axis == b.unrolled_axis && a.copies == b.copies && a.by_rows == b.by_rows &&
         a.segments == b.segments;
}

auto OnMachine(const Target& target, const auto& function) {
  return target.is_cuda() ? function(target.gpu()) : function(target.cpu());
}

}  // namespace

Space::Space(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel, bool may_split)
    : target_(plan.target()), is_of_maps_(kernel.sweeps.empty()), may_split_(may_split) {
  if (is_of_maps_) {
    AddViews(terms, plan, kernel);
    return;
  }
  views_.push_back({{}, Workload(terms, plan, kernel)});
  if (!views_[0].load.folds_rows) return;
  for (const FusedKernel& half : Halves(terms, kernel)) {
    if (!half.Stages().empty()) halves_.emplace_back(terms, plan, half, may_split);
  }
}

void Space::AddViews(Terms& terms, PlanBuilder& plan, const FusedKernel& maps) {
  // Unrolling and segments multiply the code, which only a large kernel repays.
  constexpr int64_t kFewestElements = 1024;
  constexpr int64_t kMostCopies = 16;
  const bool is_large = !IsBelow(maps.rows(), kFewestElements);
  const auto add_segments = [&](KernelSchedule view, const FusedKernel& whole) {
    if (terms.Find(whole.Roots(), TermKind::kHolds).empty()) return;
    view.segments = 1;
    const FusedKernel cut = AsSweep(terms, maps, view);
    if (cut.sweeps.size() > 1) views_.push_back({view, Workload(terms, plan, cut)});
  };
  const auto add = [&](KernelSchedule view) {
    if (std::ranges::count(views_, view, &View::schedule) > 0) return;
    const FusedKernel flat = AsSweep(terms, maps, view);
    views_.push_back({view, Workload(terms, plan, flat)});
    const Extent& all = flat.sweeps[0].length;
    view.by_rows = static_cast<int>(RunAlong(terms, flat, kColumnSlot, all) != all);
    if (view.by_rows != 0)
      views_.push_back({view, Workload(terms, plan, AsSweep(terms, maps, view))});
    if (target_.is_cuda() || !is_large) return;
    const Extent shortest = views_.back().load.sweeps[0].length.extent;
    add_segments(view, flat);
    if (view.by_rows == 0 || !IsBelow(shortest, kShortestRun)) return;
    view.by_rows = 2;
    const FusedKernel longer = AsSweep(terms, maps, view);
    if (longer.rows() == 1) return;
    views_.push_back({view, Workload(terms, plan, longer)});
    add_segments(view, longer);
  };
  add({});
  const bool has_jumps = views_.size() > 1 && views_[1].schedule.by_rows != 0;
  const std::optional<KernelSchedule> merging = is_large ? MergingView(terms, maps) : std::nullopt;
  if (merging) add(*merging);
  if (!has_jumps && !merging) return;
  std::vector<int> innermost = {static_cast<int>(maps.row_shape.size()) - 1};
  if (const auto permutation = FindPermutation(terms, plan, maps)) {
    permutation_.emplace(terms, *permutation);
    const auto read =
        std::ranges::find(maps.row_shape, permutation->shape[permutation->read_order[0]]);
    if (read + 1 < maps.row_shape.end())
      innermost.push_back(static_cast<int>(read - maps.row_shape.begin()));
  }
  for (const int axis : innermost) {
    const Extent& copies = maps.row_shape[axis];
    if (is_large && maps.row_shape.size() > 1 && IsBelow(copies, kMostCopies + 1) &&
        copies.constant() * terms.Cost(maps.Roots()) <= kLargestUnrolledCost) {
      add({.unrolled_axis = axis + 1, .copies = static_cast<int>(copies.constant())});
    }
  }
  if (const auto view = is_large ? SharingView(terms, maps) : std::nullopt) add(*view);
}

void Space::Bind(const Sizes& sizes) {
  for (View& view : views_) view.load.Bind(sizes);
  if (permutation_) permutation_->Bind(sizes);
  for (Space& half : halves_) half.Bind(sizes);
}

std::vector<Candidate> Space::Candidates(std::optional<int64_t> longest) const {
  std::vector<Candidate> candidates;
  const auto add = [&](const std::vector<KernelSchedule>& schedules) {
    for (const KernelSchedule& schedule : schedules) candidates.push_back(Estimate(schedule));
  };
  for (const auto& [view, load] : views_) {
    // The guard is on the length of a map's rows.
    const bool is_bounded = !is_of_maps_ || (view.by_rows != 0 && view.unrolled_axis == 0);
    const Request request{view, is_of_maps_, may_split_, is_bounded ? longest : std::nullopt};
    add(OnMachine(target_,
                  [&](const auto& machine) { return SchedulesFor(machine, load, request); }));
  }
  if (permutation_) {
    add(OnMachine(target_, [&](const auto& machine) {
      return SchedulesFor(machine, views_[0].load, *permutation_);
    }));
  }
  if (!halves_.empty()) add({{Apart{}}});
  std::erase_if(candidates, [](const Candidate& x) { return std::isinf(x.microseconds); });
  KILN_CHECK(!candidates.empty());
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  return candidates;
}

// This follows Split().
template <typename Machine>
void Space::CountLaunches(const Machine& machine, Candidate& candidate) const {
  constexpr double kWordBytes = 4;
  const KernelSchedule& schedule = candidate.schedule;
  const Workload& load = std::ranges::find_if(views_, [&](const View& view) {
                           return HasSameView(view.schedule, schedule);
                         })->load;
  const auto launch = [&](const Pass& pass) {
    candidate.launches.push_back(Count(machine, load, schedule, pass));
  };
  const auto combine = [&](const States& states, double lines, double parts) {
    const double bytes = states.words * kWordBytes * lines * parts;
    if (states.count > 0)
      candidate.later.push_back(Count(machine, Chore{2 * bytes, bytes, lines, parts}));
  };
  if (std::holds_alternative<Tiles>(schedule.loops) ||
      std::holds_alternative<HostTiles>(schedule.loops)) {
    return candidate.launches.push_back(Count(machine, load, *permutation_, schedule));
  }
  if (schedule.part == 0 || is_of_maps_) {
    launch({load.sweeps, 1.0 * schedule.part});
    for (const SweepLoad& sweep : load.sweeps) {
      if (load.folds_rows)
        combine(sweep.column_folds, sweep.length, PartialRows(machine, load, schedule));
    }
    return;
  }
  for (const SweepLoad& sweep : load.sweeps) {
    if (sweep.only_maps() ||
        IsBelow(sweep.length.extent, int64_t{schedule.part} * schedule.interleave + 1)) {
      double bytes = 0;
      for (const Stream& stream : sweep.streams)
        bytes += stream.is_first ? load.BytesOf(stream, sweep) : 0;
      const double each = sweep.only_maps() ? 1 : sweep.length.value;
      candidate.later.push_back(Count(
          machine,
          Chore{bytes, load.footprint(), load.rows * sweep.length / std::max(each, 1.0), each}));
      continue;
    }
    const double parts =
        std::ceil(sweep.length / schedule.interleave / schedule.part) * schedule.interleave;
    if (sweep.scans.count > 0 && !ScansInOnePass(schedule, sweep.has_chained_scans)) {
      launch({{&sweep, 1}, 1.0 * schedule.part, /*only_totals=*/true});
      combine(sweep.scans, load.rows, parts);
    }
    launch({{&sweep, 1}, 1.0 * schedule.part});
    combine(sweep.folds, load.rows, parts);
    if (sweep.length.extent.KnownFactor() % schedule.interleave != 0)
      combine(sweep.folds, load.rows, schedule.interleave);
  }
}

Candidate Space::Estimate(const KernelSchedule& schedule) const {
  Candidate candidate{schedule};
  if (std::holds_alternative<Apart>(schedule.loops)) {
    for (const Space& half : halves_) {
      const Candidate best = half.Candidates().front();
      candidate.later.insert(candidate.later.end(), best.launches.begin(), best.launches.end());
      candidate.later.insert(candidate.later.end(), best.later.begin(), best.later.end());
    }
  } else {
    OnMachine(target_, [&](const auto& machine) { CountLaunches(machine, candidate); });
  }
  Weigh(candidate, WeightsOf(target_));
  return candidate;
}

int Space::Alignment() const {
  int sum = 0;
  for (const auto& [view, load] : views_) {
    for (const SweepLoad& sweep : load.sweeps) {
      for (const Stream& stream : sweep.streams) {
        for (const Walk* walk : {&stream.row, &stream.column}) {
          if (!stream.is_main || std::abs(walk->stride) != 1) continue;
          sum += std::min({walk->aligned, walk->unbroken, kWidestGpuAccess / stream.bytes});
        }
      }
    }
  }
  return sum;
}

std::optional<int64_t> LongestFor(const KernelSchedule& schedule) {
  if (const auto* rows = std::get_if<RowSweep>(&schedule.loops); rows && rows->holds != 0) {
    return rows->round_length() - int64_t{rows->shift} * (rows->lanes - 1);
  }
  if (const auto* columns = std::get_if<ColumnSweep>(&schedule.loops);
      columns && columns->holds != 0) {
    return int64_t{columns->depth} * columns->batch;
  }
  return std::nullopt;
}

}  // namespace kiln
