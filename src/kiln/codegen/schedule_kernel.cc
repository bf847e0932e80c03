#include "kiln/codegen/schedule_kernel.h"

#include <type_traits>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/choose/choose.h"
#include "kiln/codegen/generate/cuda/generators.h"
#include "kiln/codegen/generate/host/generators.h"
#include "kiln/codegen/generate/maps.h"
#include "kiln/codegen/generate/split.h"

namespace kiln {
namespace {

void Run(Launcher& launcher, const FusedKernel& kernel, Role role);

Job JobOf(Launcher& launcher, const FusedKernel& kernel, const KernelSchedule& schedule) {
  Terms& terms = launcher.terms;
  const auto generate = [&]<typename Loops>(const Loops& loops) -> Job {
    if constexpr (std::is_same_v<Loops, Apart>) {
      Bug("the halves have schedules of their own");
    } else if constexpr (std::is_same_v<Loops, Tiles>) {
      return Generate(launcher, FindPermutation(terms, launcher.plan, kernel).value(), loops);
    } else if constexpr (std::is_same_v<Loops, HostTiles>) {
      return Generate(launcher, kernel, FindPermutation(terms, launcher.plan, kernel).value(),
                      loops);
    } else {
      if (!kernel.sweeps.empty()) return Generate(launcher, kernel, loops);
      FusedKernel sweep = AsSweep(terms, kernel, schedule);
      if (schedule.part != 0) CutIntoParts(launcher.plan, sweep, schedule);
      return Generate(launcher, std::move(sweep), loops);
    }
  };
  return std::visit(generate, schedule.loops);
}

void RunCase(Launcher& launcher, const FusedKernel& kernel, const Candidate& choice) {
  const KernelSchedule& schedule = choice.schedule;
  const std::vector<Piece> pieces = kernel.sweeps.empty()
                                        ? std::vector<Piece>{{kernel, true}}
                                        : Split(launcher.terms, launcher.plan, kernel, schedule);
  for (const Piece& piece : pieces) launcher.NoteReads(piece.kernel);
  size_t launch = 0;
  for (const auto& [piece, has_schedule] : pieces) {
    if (!has_schedule) {
      Run(launcher, piece,
          std::holds_alternative<Apart>(schedule.loops) ? Role::kHalf : Role::kPiece);
      continue;
    }
    Job job = JobOf(launcher, piece, schedule);
    job.schedule = ToString(schedule);
    if (launch < choice.launches.size()) {
      job.microseconds =
          Microseconds({&choice.launches[launch++], 1}, WeightsOf(launcher.plan.target()));
    }
    launcher.Add(std::move(job), piece);
  }
}

void RunCases(Launcher& launcher, const FusedKernel& kernel, Role role) {
  const std::vector<Case> cases = Choose(launcher.terms, launcher.plan, kernel, role,
                                         launcher.expects_large, launcher.steering);
  if (cases.size() == 1) return RunCase(launcher, cases[0].kernel, cases[0].choice);
  launcher.Flush();
  for (const Case& each : cases) {
    launcher.plan.When(each.guard, each.condition, [&] {
      RunCase(launcher, each.kernel, each.choice);
      launcher.Flush();
    });
  }
}

void Run(Launcher& launcher, const FusedKernel& kernel, Role role) {
  if (kernel.Stages().empty()) return;
  if (kernel.custom) return kernel.custom->algorithm->Schedule(launcher, kernel);
  if (!kernel.sweeps.empty()) return RunCases(launcher, kernel, role);
  FusedKernel maps = kernel;
  if (launcher.plan.target().is_cuda()) {
    for (const FusedKernel& early : TakeOutRepeatedWork(launcher.terms, launcher.plan, maps)) {
      RunCases(launcher, early, Role::kPiece);
    }
  }
  RunCases(launcher, MergeLongPieces(launcher.terms, maps), role);
}

}  // namespace

void ScheduleKernel(Launcher& launcher, const FusedKernel& kernel) {
  Run(launcher, kernel, Role::kWhole);
}

}  // namespace kiln
