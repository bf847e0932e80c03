#pragma once

#include <array>

#include "tests/simulator/machine/code.h"
#include "tests/simulator/machine/operand.h"

// What Hopper's pipelines are made of: phased barriers, and the copy engine.
namespace kiln::simulator {

Action InitializeBarrier(const Operand& barrier, Register arrivals);
Action ArriveAtBarrier(const Operand& barrier, Register announced_bytes);
// st.async: a word for any block of the cluster, which counts as arrived bytes at its barrier.
Action SendWord(const Operand& to, Register word, const Operand& barrier);
Action TestBarrier(Register has_passed, const Operand& barrier, Register parity);

// bar.arrive is the first of these, and bar.sync is both.
Action ArriveAtNamedBarrier(Register number, int threads);
Action AwaitNamedBarrier(Register number);

struct Box {
  Operand shared;
  Register map;
  std::array<Register, 3> corner;  // The column, the row and the matrix.
};

struct BoxCopy {
  Box box;
  Operand barrier;
  std::optional<Register> ranks;  // A bit for each block that gets the box.
};
// The box lands at once. A reader that has not waited for the barrier races with it.
Action CopyBox(const BoxCopy& copy);

// The box is read both now and at the wait, and lands only then.
Action StartBoxStore(const Box& box);
void CommitBoxStores(Warp& warp);
Action AwaitBoxStores(size_t pending_groups);

}  // namespace kiln::simulator
