// The host schedules that are right for a workload, short of those that are plainly hopeless.

#include <numeric>
#include <set>

#include "kiln/codegen/choose/models.h"

namespace kiln {
namespace {

// LLVM's time grows with the code, so unrolling stops at about this many instructions.
constexpr double kLargestUnrolledCost = 1500;

int NativeLanes(const Cpu& cpu, const Workload& load) {
  return cpu.vector_bytes / load.widest_value;
}

// The lanes of one register or a few, or as few as cover that extent.
std::set<int> LanesAlong(const Cpu& cpu, const Workload& load, const Size& extent) {
  const int native = NativeLanes(cpu, load);
  const int most = extent.extent.IsConstant() ? CeilPow2(extent) : ir::kMostLanes;
  // Two registers under a mask are slower than two turns of one.
  const bool is_often_masked =
      IsBelow(extent.extent, 8 * native) && extent.extent.constant() % (2 * native) != 0;
  if (is_often_masked) return {std::min(native, most)};
  std::set<int> lanes;
  // A recurrence waits for each step, so it gains from still more chains.
  for (int registers = 1; registers <= (load.has_recurrence ? 4 : 2); registers *= 2)
    lanes.insert(std::min({registers * native, most, ir::kMostLanes}));
  return lanes;
}

bool HasCrookedStores(const Workload& load) {
  return load.AnyStream([](const Stream& x) {
    return x.is_store && x.is_main && x.column.stride == 1 &&
           x.column.aligned * x.bytes < kLineBytes;
  });
}

}  // namespace

std::vector<KernelSchedule> SchedulesFor(const Cpu& cpu, const Workload& load,
                                         const Request& request) {
  const Size& length =
      std::ranges::max_element(load.sweeps, {}, [](auto& x) { return x.length.value; })->length;
  std::vector<KernelSchedule> schedules;
  const auto add = [&](const auto& loops, int part = 0, int interleave = 1) {
    const bool is_shorter = !load.has_constant_lengths || 1.0 * part * interleave < length;
    const bool may_split = request.is_of_maps
                               ? load.sweeps.size() == 1
                               : request.may_split && !load.has_recurrence && !load.folds_rows;
    if (part != 0 && !(is_shorter && may_split)) return;
    KernelSchedule& schedule = schedules.emplace_back(request.view);
    schedule.loops = loops;
    schedule.part = part;
    schedule.interleave = interleave;
  };
  const bool lies_along = load.StepsWithin(/*rows=*/false, 8);
  const bool lies_across = load.rows.extent != 1 && load.StepsWithin(/*rows=*/true, 16);

  if (!load.has_recurrence &&
      (lies_along || !lies_across || load.folds_rows || request.is_of_maps)) {
    const bool may_shift = !IsBelow(length.extent, 64) && HasCrookedStores(load);
    for (const int lanes : LanesAlong(cpu, load, length)) {
      for (int shift = 0; shift <= static_cast<int>(may_shift); ++shift) {
        for (const int rows : load.folds_rows ? std::set{8, 32} : std::set{1}) {
          for (const int part : {0, 4096, 16384, 65536})
            add(HostRowSweep{lanes, rows, shift}, part);
        }
      }
    }
  }
  if (request.is_of_maps || load.folds_rows) return schedules;
  if (load.AnyStream([](const Stream& x) { return x.is_main && x.CanTurn(); })) {
    for (const int lanes : LanesAlong(cpu, load, load.run)) {
      for (const int turn : {32, 64, 128}) {
        if (lanes > 1) add(HostColumnSweep{.lanes = lanes, .tile = 1024, .turn = turn});
        if (IsBelow(length.extent, turn + 1)) break;
      }
    }
  }
  if (!(lies_across || load.has_recurrence || (!lies_along && load.rows.extent != 1)))
    return schedules;

  const auto add_columns = [&](int lanes, int gather, int ways, double run) {
    for (const int tile : {64, 256, 1024, 4096}) {
      for (const int visit : {0, 1, 4, 8}) {
        if (visit == 0 ? tile != 64 : run <= lanes) continue;
        const HostColumnSweep sweep{lanes, tile, visit, 0, gather};
        if (ways == 1) add(sweep);
        for (const int part : {64, 512, 4096}) add(sweep, part, ways);
      }
      if (load.run.extent.IsConstant() && tile >= run) break;
    }
  };
  const int native = NativeLanes(cpu, load);
  const bool has_short_runs = load.run.extent != load.rows.extent && load.run < native;
  for (int gather = 0; gather <= static_cast<int>(has_short_runs); ++gather) {
    const Size& run = gather != 0 ? load.rows : load.run;
    for (const int lanes : LanesAlong(cpu, load, run)) {
      if (load.has_constant_lengths && length <= 16 &&
          length * load.cost() <= kLargestUnrolledCost) {
        add(HostColumnSweep{lanes, 1024, 0, 1, gather});
      }
      add_columns(lanes, gather, 1, run.extent.IsConstant() ? run.value : HUGE_VAL);
    }
  }
  // Interleaving pays only where each column's rows lie right after the last one's.
  if (!load.has_scans && IsBelow(load.run.extent, 16 * native) && load.run >= 1 &&
      load.StepsWithin(/*rows=*/false, load.run)) {
    const int run = static_cast<int>(load.run);
    const int ways = std::max(native / std::gcd(run, native), CeilPow2(4.0 * native / run));
    if (ways > 1) add_columns(native, 0, ways, run * ways);
  }
  return schedules;
}

std::vector<KernelSchedule> SchedulesFor(const Cpu& cpu, const Workload& load,
                                         const PermutationLoad& permutation) {
  std::vector<KernelSchedule> schedules;
  if (permutation.read_order[0] + 1 == std::ssize(permutation.shape)) return schedules;
  const int widest = std::min(NativeLanes(cpu, load), 16);
  for (int lanes = widest; lanes >= std::max(widest / 4, 2); lanes /= 2) {
    for (const int side : {64, 128, 256}) schedules.push_back({HostTiles{lanes, side}});
  }
  return schedules;
}

}  // namespace kiln
