#pragma once

#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/permutation.h"
#include "kiln/codegen/generate/schedule.h"

namespace kiln {

Job Generate(Launcher& launcher, FusedKernel kernel, const HostRowSweep& schedule);
Job Generate(Launcher& launcher, FusedKernel kernel, const HostColumnSweep& schedule);
// The permutation's innermost axes must differ.
Job Generate(Launcher& launcher, const FusedKernel& maps, const Permutation& permutation,
             const HostTiles& schedule);

}  // namespace kiln
