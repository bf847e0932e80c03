#pragma once

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/generate/launcher.h"

namespace kiln {

// Picks a schedule for the plan's target, and adds the kernel's launches.
void ScheduleKernel(Launcher& launcher, const FusedKernel& kernel);

}  // namespace kiln
