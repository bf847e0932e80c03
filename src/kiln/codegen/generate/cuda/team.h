#pragma once

#include <vector>

#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {

// The threads that share one fold or scan: part of a warp, several warps, or a cluster of blocks.
// Every thread of the block must reach each call, and every member gets the same bits.
class Team {
 public:
  // `size` neighbouring threads of each of `cluster` blocks: a power of two, or whole warps.
  static Team OfNeighbours(ir::Builder& builder, int size, int block_threads, int cluster);
  // Every `stride`-th thread of the block. Both are powers of two.
  static Team OfEvery(ir::Builder& builder, int stride, int block_threads);

  // In a loop, a call must wait until the last round's readers are done with shared memory.
  void Fold(std::span<SweepState::Total> totals, bool is_in_loop);
  // Call after such a loop.
  void Leave();
  // Neighbours only. Members hold the columns in scan order. Each prefix starts from any `carry`.
  Prefixes Scan(const Stage& stage, const Tuple& values, bool is_in_loop, const Tuple& carry = {});
  // OfEvery only, with each lane a scan of its own. Gives the total of earlier members, and of all.
  Prefixes ScanMembers(Monoid monoid, const Tuple& values);

 private:
  Team(ir::Builder& builder, int size, int stride, int block_threads, int cluster);

  void FoldWarps(std::span<SweepState::Total* const> totals);
  void FoldBlocks(std::span<SweepState::Total* const> totals, bool is_in_loop);

  ir::Builder& b_;
  int size_;
  int stride_;
  int block_threads_;
  int cluster_;
  bool has_met_cluster_ = false;
};

// Folds the lanes of a warp that are `first`, 2 * first, ... below `limit` apart.
Tuple FoldInWarp(Monoid monoid, Tuple values, int first, int limit);
// Inclusive prefixes within each run of `size` lanes of a warp.
Tuple ScanInWarp(Monoid monoid, Tuple values, int size);

}  // namespace kiln
