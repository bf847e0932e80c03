#pragma once

namespace kiln {

// How many forks lie between this process and the one that loaded kiln. Neither OpenMP's threads
// nor the CUDA driver survive one.
int ForkDepth();

// Where ForkDepth() is 0: whether this thread came out of a fork before kiln was loaded.
bool ForkedBeforeLoading();

}  // namespace kiln
