#pragma once

#include "kiln/codegen/generate/cuda/look_back.h"
#include "kiln/codegen/generate/launcher.h"
#include "kiln/codegen/generate/maps.h"

namespace kiln {

void ScheduleForCuda(Launcher& launcher, const FusedKernel& kernel);

// For a kernel that ScansInOnePass.
void ScheduleChainedScan(Launcher& launcher, FusedKernel kernel);

// A team of threads sweeps a row, or a part of one. In each round a thread takes `batch` vectors.
// If one round covers the row, its values stay in registers from sweep to sweep.
struct RowTiling {
  int lanes = 1;
  int team = 1;  // Threads in each block.
  int cluster = 1;
  int batch = 1;
  int block_threads = 0;
  int blocks_per_multiprocessor = 0;
  // Whether a row that takes several rounds waits in shared memory for the later sweeps.
  bool stashes = false;
  // How many lanes come before a row's first column, so that its vectors are aligned.
  Index shift;

  int64_t round_length() const { return int64_t{lanes} * team * cluster * batch; }
};

// Turns a total of the first sweep into the state that a part's scan starts from.
struct Chain {
  LookBack look_back;
  std::vector<TermId> initial;  // Before the first part; the identity if empty.
};
Job CudaRows(Launcher& launcher, FusedKernel kernel, const RowTiling& tiling,
             std::vector<Chain> chains = {});

// A thread takes a vector of neighbouring rows, and shares their columns with `depth` - 1 others.
// If one round covers the columns, their values stay in registers from sweep to sweep.
struct ColumnTiling {
  int lanes = 1;
  int width = 1;  // Threads across the rows.
  int depth = 1;
  int batch = 1;  // Columns whose loads are in flight together.
};
Job CudaColumns(Launcher& launcher, FusedKernel kernel, const ColumnTiling& tiling);

Job CudaTranspose(Launcher& launcher, const Transposition& transposition);

}  // namespace kiln
