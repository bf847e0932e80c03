#pragma once

#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/permutation.h"
#include "kiln/codegen/generate/schedule.h"

namespace kiln {

Job Generate(Launcher& launcher, FusedKernel kernel, const RowSweep& schedule);
Job Generate(Launcher& launcher, FusedKernel kernel, const ColumnSweep& schedule);
Job Generate(Launcher& launcher, const Permutation& permutation, const Tiles& schedule);

}  // namespace kiln
