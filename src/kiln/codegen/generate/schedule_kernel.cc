#include "kiln/codegen/generate/schedule_kernel.h"

#include "kiln/codegen/generate/cuda/schedules.h"
#include "kiln/codegen/generate/host/schedules.h"
#include "kiln/codegen/generate/maps.h"
#include "kiln/codegen/generate/split_scan.h"

namespace kiln {
namespace {

void ScheduleForTarget(Launcher& launcher, const FusedKernel& kernel) {
  if (launcher.plan.target().is_cuda()) {
    ScheduleForCuda(launcher, kernel);
  } else {
    ScheduleForHost(launcher, kernel);
  }
}

void ScheduleMaps(Launcher& launcher, FusedKernel maps) {
  if (launcher.plan.target().is_cuda()) {
    for (const FusedKernel& early : TakeOutRepeatedWork(launcher.terms, launcher.plan, maps)) {
      ScheduleForCuda(launcher, early);
    }
  }
  ScheduleForTarget(launcher, MergePieces(launcher.terms, maps));
}

}  // namespace

void ScheduleKernel(Launcher& launcher, const FusedKernel& kernel) {
  if (kernel.Stages().empty()) return;
  if (kernel.custom) {
    kernel.custom->algorithm->Schedule(launcher, kernel);
  } else if (kernel.sweeps.empty()) {
    ScheduleMaps(launcher, kernel);
  } else if (ScansParts(kernel) && !ScansInOnePass(launcher.plan.target(), kernel)) {
    for (const FusedKernel& pass : InThreePasses(launcher.terms, launcher.plan, kernel))
      ScheduleForTarget(launcher, pass);
  } else if (ScansParts(kernel)) {
    ScheduleChainedScan(launcher, kernel);
  } else {
    ScheduleForTarget(launcher, kernel);
  }
}

}  // namespace kiln
