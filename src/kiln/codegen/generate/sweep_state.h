#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "kiln/codegen/generate/monoid.h"
#include "kiln/codegen/generate/scope.h"

namespace kiln {

// The running value of one fold, scan or recurrence.
class Accumulator {
 public:
  // A blocked sum sets its subtotal aside at each Flush(), so that its error grows slowly.
  Accumulator(Monoid monoid, const Tuple& initial, bool blocked);

  Tuple Get() const;
  Tuple Subtotal() const;  // Since the last Flush(). It is what Set() replaces.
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
    // Set when one step covers several columns: adds them to the state, and gives their prefixes.
    std::function<Tuple(const Stage&, const Accumulator&, const Tuple&)> scan;
    // Takes the values of the stage, by its number in the sweep, that folds the rows.
    std::function<void(Scope&, size_t, const Tuple&)> fold_rows;
  };

  // `steps` is how many times Step() runs, at most.
  SweepState(Scope& row, const Sweep& sweep, const Extent& steps, Hooks hooks);

  // `stages` are the sweep's own, or a copy of them for one column. `valid` masks the columns that
  // exist. The caller writes the stores.
  std::vector<PendingStore> Step(Scope& scope, std::span<const Stage> stages, ir::Value valid);
  // For threads that share each scan and hold consecutive columns. `share` takes this thread's
  // total of the next steps, and gives that of the threads before it and of all. Call EndRound()
  // after.
  void StartFromShare(std::deque<Scope>& steps, std::span<const ir::Value> valid,
                      const std::function<Prefixes(Monoid, const Tuple&)>& share);
  // Ends the body of a loop that makes `steps` steps each time. `count` numbers its rounds.
  void EndRound(ir::Value count, int steps);
  std::vector<ir::Variable> Variables() const;

  struct Total {
    const Stage* stage;
    Tuple values;
  };
  // This task's or thread's share of each fold, and the state that ends each scan.
  std::vector<Total> Totals();

 private:
  Tuple Masked(const Stage& stage, const Tuple& values, ir::Value valid) const;
  Tuple Advance(const Scope& scope, size_t number, const Tuple& values);
  void Settle();

  const Sweep* sweep_;
  Hooks hooks_;
  int lanes_;
  bool is_blocked_ = false;
  // These are by stage.
  std::vector<std::optional<Accumulator>> states_;
  std::set<size_t> sampled_;                      // Moments that take one element at a time.
  std::map<size_t, std::vector<Tuple>> waiting_;  // Values that a fold will take in bulk.
  std::map<size_t, Tuple> after_round_;           // The state of a shared scan.
};

// With lanes across rows, writes a few columns out one after another in a single scope. Short
// rows then load and store as whole vectors.
std::vector<PendingStore> StepThroughAll(Terms& terms, Scope& rows, const Sweep& sweep,
                                         SweepState& state);

// Makes the totals known to the row's later terms, and gives their stores.
void Publish(Scope& row, std::span<const SweepState::Total> totals,
             std::vector<PendingStore>& stores);
// Appends the stores of the stages that have one value a row, and writes them all.
void FinishRow(Scope& row, const FusedKernel& kernel, std::vector<PendingStore> stores);

}  // namespace kiln
