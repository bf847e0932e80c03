#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "kiln/codegen/product/cuda/factor.h"

// What becomes of finished sums.
namespace kiln::cuda {

struct Result {
  Extent batch;
  SlotExtent rows;
  SlotExtent columns;
  DType dtype = kF32;
  Epilogue epilogue;
};

std::vector<Store> NeededStores(const Epilogue& epilogue);
// Whether only narrow floats are stored, whose rounding hides the drift of a long sum.
bool IsRounded(const PlanBuilder& plan, const Epilogue& epilogue);

// Where a warp's sums start in the result.
struct Corner {
  Value batch;
  Value part;
  Value row;
  Value column;
  Value group_end;  // With groups of rows: the rows from this one on are another's.

  Value EndOfRows(KernelBuilder& b, const Result& result) const {
    return group_end ? group_end : b.Int(result.rows.extent, kI32);
  }
};

// Puts so many lanes along the result's columns.
Rewriter Vectorizer(Terms& terms, PlanBuilder& plan, const Result& result, int lanes);
// The most lanes, up to `most`, at which every store is one aligned access.
int StoreLanes(Terms& terms, PlanBuilder& plan, const Result& result, int most);

// A scope for each pair of a thread's sums. What varies along one axis alone, as a bias does, is
// loaded once.
class FragmentScopes {
 public:
  // `bind_columns` gets a fragment's number.
  FragmentScopes(const Scope& outer, const Result& result, const Sums& sums, const Corner& corner,
                 std::span<const TermId> roots, int fragments,
                 const std::function<void(Scope&, int)>& bind_columns);

  // For the row so far below the thread's first.
  const Scope& Row(int down);
  Scope At(int down, int fragment);

 private:
  void BindRow(Scope& scope, int down) const;

  const Scope& outer_;
  int slot_;
  Value row_;
  Value end_;
  std::vector<TermId> loads_;
  std::deque<Scope> columns_;
  std::map<int, Scope> rows_;
};

// Runs the epilogue on a warp's sums. They pass through shared memory a slab at a time, so that its
// accesses are wide and coalesced, and its code appears once.
class ResultWriter {
 public:
  static constexpr int kWarpBytes = 4096;

  ResultWriter(Terms& terms, PlanBuilder& plan, Result result, DType sum_type, int warp_columns);

  // `staging` is the offset of kWarpBytes that only this warp uses.
  void Write(KernelBuilder& b, const Sums& sums, const Corner& corner, const SharedBytes& shared,
             Value staging) const;

 private:
  void WriteSlab(KernelBuilder& b, const Corner& corner, const std::function<void()>& stage,
                 const std::function<Value(Value, Value)>& read) const;

  Terms& terms_;
  Result result_;
  int warp_columns_;
  int lanes_;
  int slab_columns_;
  std::vector<Stage> maps_;  // With lanes along the columns.
};

// A result whose sums are cut into parts, numbered by kPartSlot. A second kernel combines them in a
// fixed order, so the bits do not depend on timing.
class Partials {
 public:
  Partials(Terms& terms, PlanBuilder& plan, Result result, DType sum_type, const Extent& parts);

  // Its epilogue only stores each part.
  const Result& partial() const { return partial_; }

  // Gets a scope with the result's slots bound, and the term that loads a part.
  using Combiner = std::function<Value(Scope&, TermId)>;
  void Combine(const Combiner& combine) const;
  // Folds what `term` gives for each part.
  Value Fold(Scope& scope, FoldKind kind, DType dtype,
             const std::function<Value(Scope&)>& term) const;

 private:
  Terms& terms_;
  PlanBuilder& plan_;
  Result result_;
  Result partial_;
  Extent parts_;
};

}  // namespace kiln::cuda
