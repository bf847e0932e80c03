#pragma once

#include <functional>
#include <vector>

#include "kiln/codegen/schedule/monoid.h"
#include "kiln/codegen/schedule/scope.h"

namespace kiln {

// The running value of one fold, scan or recurrence.
class Accumulator {
 public:
  // A blocked sum sets its subtotal aside at each Flush(), so that its error grows slowly.
  Accumulator(Monoid monoid, const Tuple& initial, bool blocked);

  Tuple Get() const;
  void Set(const Tuple& values) const;
  void Add(const Tuple& values) const;
  void Flush() const;
  std::vector<ir::Variable> Variables() const;

 private:
  Monoid monoid_;
  std::vector<ir::Variable> current_;
  std::vector<ir::Variable> set_aside_;
};

// A tuple with the dtypes of the stage's values and the monoid's identity in every lane.
Tuple IdentityOf(const Scope& scope, const Stage& stage, int lanes);
Tuple Evaluate(Scope& scope, std::span<const TermId> terms);
std::vector<PendingStore> EvaluateMaps(Scope& scope, std::span<const Stage> maps);
std::vector<TermId> RootsOf(std::span<const Stage> stages);

// What a sweep does at each column, on any target and in either layout. A schedule decides where
// the columns are and how lanes and threads combine.
class SweepState {
 public:
  static constexpr int kStepsPerFlush = 64;

  struct Hooks {
    // Set when one step covers several columns: gives their prefixes.
    std::function<Prefixes(const Stage&, const Tuple&)> scan;
    // Takes the values of the stage, by its number in the sweep, that folds the rows.
    std::function<void(Scope&, size_t, const Tuple&)> fold_rows;
  };

  // `steps` is how many times Step() runs, at most.
  SweepState(Scope& row, const Sweep& sweep, const Extent& steps, Hooks hooks);

  // `stages` are the sweep's own, or a copy of them for one column. `valid` masks the columns that
  // exist. The caller writes the stores.
  std::vector<PendingStore> Step(Scope& scope, std::span<const Stage> stages, ir::Value valid);
  // Call after every `steps` steps, with how many times it was called before.
  void FlushNowAndThen(ir::Value count, int steps) const;
  std::vector<ir::Variable> Variables() const;

  struct Total {
    const Stage* stage;
    Tuple values;
  };
  // This task's or thread's share of each fold, and the state that ends each scan.
  std::vector<Total> Totals() const;

 private:
  Tuple Advance(const Stage& stage, const Accumulator& state, const Tuple& values,
                ir::Value valid) const;

  const Sweep* sweep_;
  Hooks hooks_;
  int lanes_;
  bool is_blocked_ = false;
  std::vector<std::optional<Accumulator>> states_;  // By stage.
};

// With lanes across rows, a few columns are best written out one after another in a single scope:
// short rows then load and store as whole vectors.
bool CanUnroll(const Terms& terms, const Sweep& sweep);
std::vector<PendingStore> StepThroughAll(Terms& terms, Scope& rows, const Sweep& sweep,
                                         SweepState& state);

// Makes the totals known to the row's later terms, and gives their stores.
void Publish(Scope& row, std::span<const SweepState::Total> totals,
             std::vector<PendingStore>& stores);
// Appends the stores of the stages that have one value a row, and writes them all.
void FinishRow(Scope& row, const FusedKernel& kernel, std::vector<PendingStore> stores);

}  // namespace kiln
