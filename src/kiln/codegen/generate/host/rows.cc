#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/generators.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kPrefetchBytes = 2048;
// A later sweep recomputes a value that is cheaper than this, and reloads any other.
constexpr int kCostWorthKeeping = 10;
constexpr int64_t kLongestKeptRow = 1 << 20;

Tuple ScanAnyVector(const Stage& stage, const Accumulator& state, const Tuple& values) {
  const Tuple before = state.Get();
  const Prefixes prefixes = ScanLanes(stage, values);
  state.Add(prefixes.total);
  return Combine(stage.monoid, before, prefixes.each);
}

// While no value is far above the running scale, a scaled sum keeps that scale and is a plain sum.
Tuple ScanVector(const Stage& stage, const Accumulator& state, const Tuple& values) {
  constexpr double kLargestRise = 30;
  if (stage.monoid != Monoid::kScaledSum) return ScanAnyVector(stage, state, values);
  const Tuple before = state.Get();
  const Accumulator prefixes(stage.monoid, before, /*blocked=*/false);
  const Value rise = values[0] - before[0];
  const auto keep_scale = [&] {
    Stage sum = stage;
    sum.monoid = Monoid::kAdd;
    const auto [each, total] = ScanLanes(sum, {values[1] * ir::ExpOfNonPositive(rise)});
    prefixes.Set({before[0], before[1] + each[0]});
    state.Set({before[0], before[1] + total[0]});
  };
  rise.builder().If(
      AnyLane(~(rise <= kLargestRise)), [&] { prefixes.Set(ScanAnyVector(stage, state, values)); },
      keep_scale);
  return prefixes.Get();
}

class RowGenerator {
 public:
  RowGenerator(Launcher& launcher, FusedKernel kernel, const HostRowSweep& schedule)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        kernel_(std::move(kernel)),
        lanes_(schedule.lanes),
        streaming_(launcher, kernel_),
        folds_rows_(HasFoldOfRows(kernel_)) {
    for (const Sweep& sweep : kernel_.sweeps) streaming_.SpareParallelRuns(launcher, sweep, lanes_);
    if (schedule.shift != 0) {
      FindShift();
    } else {
      streaming_.SpareCrookedRows(launcher, kernel_);
    }
    VectorizeColumns(terms_, plan_, kernel_, lanes_, shift_);
    ChooseKeptValues();
    if (streaming_.IsWorthPrefetching()) ChoosePrefetches();
  }

  Extent Tasks() const { return kernel_.parts.count * (folds_rows_ ? 1 : kernel_.rows()); }

  void Emit(KernelBuilder& b, Value first, Value last) {
    for (Kept& kept : kept_) {
      kept.memory =
          b.ThreadScratch(terms_[kept.term].dtype, kernel_.sweeps[kept.sweep].length + 2 * lanes_);
    }
    Scope top(b, terms_, lanes_);
    top.Hoist(kernel_.Roots(), /*with_loads=*/false);
    b.For(first, last, 1, [&](Value task) {
      Scope scope = top.Nested();
      const Value parts = b.Int(kernel_.parts.count);
      const Value part = task % parts;
      scope.Bind(kPartSlot, part);
      if (!folds_rows_) return EmitRow(scope, task / parts, part);
      ClearPartials(scope);
      const Value rows = b.Int(kernel_.rows());
      b.For(part * rows / parts, (part + 1) * rows / parts, 1,
            [&](Value row) { EmitRow(scope, row, part); });
    });
    streaming_.Finish(b);
  }

 private:
  // A value that one sweep leaves in the thread's scratch for later ones.
  struct Kept {
    TermId term;
    size_t sweep;
    ir::MemoryId memory;
  };

  // Only aligned stores can stream, so a row that starts out of line begins with a partial vector.
  void FindShift() {
    for (const Access& access : MainAccesses(terms_, plan_, kernel_)) {
      if (!streaming_.MayStream(access.buffer) ||
          StrideAlong(terms_, access.offset, kColumnSlot) != 1)
        continue;
      const int aligned = std::min(plan_.target().vector_bytes() / access.bytes, lanes_);
      shift_ = ShiftToAlign(terms_, kernel_, access.offset, aligned).value_or(0);
      return;
    }
  }

  // As ForChunks, but the first chunk is ragged too.
  void ForShiftedChunks(const Scope& outer, const Sweep& sweep, Value shift, Value first,
                        Value last, const std::function<void(Scope&, Value)>& body) const {
    KernelBuilder& b = outer.builder();
    const Value end = shift + b.Int(sweep.length);
    b.For(first, last, 1, [&](Value step) {
      const Value chunk = sweep.reverse ? first + last - 1 - step : step;
      const auto visit = [&](bool is_ragged) {
        Scope scope = outer.Nested();
        scope.BindChunk(chunk);
        if (is_ragged) scope.KeepWithin(shift, end);
        body(scope, chunk);
      };
      b.If((chunk * lanes_ >= shift) & (chunk < end / lanes_), [&] { visit(false); },
           [&] { visit(true); });
    });
  }

  void ChooseKeptValues() {
    std::map<TermId, size_t> first_sweep;
    for (size_t number = 0; number < kernel_.sweeps.size(); ++number) {
      const Sweep& sweep = kernel_.sweeps[number];
      if (plan_.Usual(sweep.length) >= kLongestKeptRow) continue;
      terms_.Walk(RootsOf(sweep.stages), [&](TermId term) {
        if ((terms_.AxesOf(term) & AxisBit(kLaneSlot)) == 0) return false;
        const size_t source = first_sweep.emplace(term, number).first->second;
        const bool is_value = terms_[term].kind >= TermKind::kLoad && terms_[term].dtype != kBool;
        if (source == number || !is_value || kernel_.sweeps[source].length != sweep.length ||
            terms_.Cost({&term, 1}, AxisBit(kLaneSlot)) < kCostWorthKeeping) {
          return true;
        }
        if (std::ranges::count(kept_, term, &Kept::term) == 0) kept_.push_back({term, source});
        return false;
      });
    }
  }

  // Several sweeps share the fetching of the next row, so that memory is busy while they compute.
  // So does a single sweep over rows that lie apart. Any other looks ahead along its way.
  void ChoosePrefetches() {
    for (const Access& access : MainAccesses(terms_, plan_, kernel_)) {
      const std::optional<Extent> pitch = StrideAlong(terms_, access.offset, kRowSlot);
      const Extent& length = kernel_.sweeps[0].length;
      const bool is_apart = !pitch || (IsBelow(length * access.bytes, kPrefetchBytes / 2) &&
                                       !IsBelow(*pitch, 4 * length.constant()));
      if (access.is_store) continue;
      const bool is_long = plan_.Usual(kernel_.sweeps.back().length) >= 65536;
      if ((kernel_.sweeps.size() > 1 && !is_long && !kernel_.is_split()) || is_apart) {
        next_row_.insert(access.buffer);
        if (is_apart) rows_ahead_ = RowsToFetchAhead(access);
      } else {
        ahead_.insert(access.buffer);
      }
    }
  }

  // A short row is done long before its line arrives.
  int RowsToFetchAhead(const Access& access) const {
    constexpr double kMostRows = 16;
    const double row_bytes = Nominal(kernel_.sweeps[0].length) * access.bytes;
    return std::clamp(kPrefetchBytes / std::max(row_bytes, 1.0), 1.0, kMostRows);
  }

  void Prefetch(Scope& scope, const Scope* next_row, size_t number, Value chunk) const {
    const Sweep& sweep = kernel_.sweeps[number];
    const auto each_load = [&](std::span<const TermId> roots, const std::set<BufferId>& buffers,
                               Scope& at, int ahead, ir::Hint hint) {
      for (const TermId id : terms_.Find(roots, TermKind::kLoad)) {
        const Term& load = terms_[id];
        if (!buffers.contains(load.id) || !terms_.Find({&id, 1}, TermKind::kResult).empty())
          continue;
        const TermId guard = load.operands[0];
        const bool is_scalar = (terms_.AxesOf(guard) & AxisBit(kLaneSlot)) == 0;
        at.builder().If(is_scalar ? at(guard) : Value(),
                        [&] { at.Nested().Prefetch(load.id, load.index, ahead, hint); });
      }
    };
    // One input on its way to an output is best fetched all the way. More would crowd the first
    // level.
    const bool is_lone_stream =
        ahead_.size() == 1 &&
        std::ranges::any_of(sweep.stages, [](const Stage& stage) { return !stage.stores.empty(); });
    each_load(RootsOf(sweep.stages), ahead_, scope,
              sweep.reverse ? -kPrefetchBytes : kPrefetchBytes,
              is_lone_stream ? ir::Hint::kStreaming : ir::Hint::kNone);
    if (next_row == nullptr) return;
    Scope next = next_row->Nested();
    const int64_t share = kernel_.sweeps.size() - FirstToFetch();
    const Value chunks = scope.builder().Int(plan_.CeilDiv(sweep.length, lanes_));
    next.BindChunk((chunks * (number - FirstToFetch()) + chunk) / share);
    std::vector<TermId> roots;
    for (const Sweep& other : kernel_.sweeps) {
      if (other.length == sweep.length)
        std::ranges::copy(RootsOf(other.stages), std::back_inserter(roots));
    }
    each_load(roots, next_row_, next, 0, ir::Hint::kNone);
  }

  // The hardware cannot follow many short runs, as a `concat` of many parts writes.
  void PrefetchStores(Scope& scope, std::span<const PendingStore> stores) const {
    constexpr size_t kMostFollowed = 4;
    if (stores.size() <= kMostFollowed || !streaming_.IsWorthPrefetching()) return;
    for (const auto& [store, value] : stores) {
      const std::optional<Extent> pitch = StrideAlong(terms_, store.offset, kRowSlot);
      if (store.needed && pitch && !streaming_.MayStream(store.buffer)) {
        scope.Prefetch(store.buffer, store.offset + *pitch, 0);
      }
    }
  }

  size_t FirstToFetch() const { return AreSweepsAlike(kernel_) ? 0 : kernel_.sweeps.size() - 1; }

  void ClearPartials(const Scope& task) const {
    KernelBuilder& b = task.builder();
    for (const Sweep& sweep : kernel_.sweeps) {
      for (const Stage& stage : sweep.stages) {
        if (!FoldsRows(stage)) continue;
        ForChunks(task, sweep.length, b.Int(0), b.Int(plan_.CeilDiv(sweep.length, lanes_)),
                  [&](Scope& scope, Value) {
                    WritePartials(scope, stage, IdentityOf(scope, stage, lanes_));
                  });
      }
    }
  }

  static void WritePartials(Scope& scope, const Stage& stage, const Tuple& values) {
    std::vector<PendingStore> stores;
    stores.reserve(values.size());
    for (size_t i = 0; i < values.size(); ++i) stores.push_back({stage.totals[i], values[i]});
    scope.Write(stores);
  }

  static void AddToPartials(Scope& scope, const Stage& stage, const Tuple& values) {
    Tuple partials;
    for (const Store& total : stage.totals)
      partials.push_back(scope.Load(total.buffer, total.offset));
    WritePartials(scope, stage, Combine(stage.monoid, partials, values));
  }

  void EmitRow(const Scope& task, Value position, Value part) const {
    KernelBuilder& b = task.builder();
    Scope row = task.Nested();
    row.Bind(kRowSlot, position);
    std::vector<PendingStore> stores;
    for (size_t number = 0; number < kernel_.sweeps.size(); ++number) {
      std::optional<Scope> next_row;
      if (!next_row_.empty() && number >= FirstToFetch()) {
        next_row = task.Nested();
        next_row->Bind(kRowSlot, Min(position + rows_ahead_, b.Int(kernel_.rows()) - 1));
      }
      Publish(row, EmitSweep(row, next_row ? &*next_row : nullptr, number, part), stores);
    }
    FinishRow(row, kernel_, std::move(stores));
  }

  std::vector<SweepState::Total> EmitSweep(Scope& row, Scope* next_row, size_t number,
                                           Value part) const {
    KernelBuilder& b = row.builder();
    const Sweep& sweep = kernel_.sweeps[number];
    const Extent steps =
        plan_.CeilDiv(kernel_.is_split() ? kernel_.parts.length : sweep.length, lanes_);
    const Value shift = shift_ == 0 ? Value() : row(terms_.ValueOf(shift_));
    const Value chunks = shift ? (shift + b.Int(sweep.length + (lanes_ - 1))) / lanes_
                               : b.Int(plan_.CeilDiv(sweep.length, lanes_));
    const Value first = kernel_.is_split() ? part * b.Int(steps) : b.Int(0);
    const Value last = kernel_.is_split() ? Min(first + b.Int(steps), chunks) : chunks;

    SweepState state(
        row, sweep, steps,
        {.scan = ScanVector, .fold_rows = [&](Scope& scope, size_t stage, const Tuple& values) {
           AddToPartials(scope, sweep.stages[stage], values);
         }});
    // Nothing is hoisted out of a sweep that does not run, where it might not exist.
    b.If(Both(first < last, shift ? b.Int(sweep.length) > 0 : Value()), [&] {
      Scope outer = row.Nested();
      outer.Hoist(RootsOf(sweep.stages));
      if (next_row != nullptr)
        next_row->Hoist(terms_.Find(RootsOf(sweep.stages), TermKind::kClamp));
      const auto step = [&](Scope& scope, Value chunk) {
        if (!scope.Mask() || rows_ahead_ > 1) Prefetch(scope, next_row, number, chunk);
        for (const Kept& kept : kept_) {
          if (kept.sweep < number && kernel_.sweeps[kept.sweep].length == sweep.length) {
            scope.Define(kept.term, b.Load(kept.memory, chunk * lanes_, lanes_));
          }
        }
        const std::vector<PendingStore> stores = state.Step(scope, sweep.stages, scope.Mask());
        for (const Kept& kept : kept_) {
          if (kept.sweep == number)
            b.Store(kept.memory, chunk * lanes_, Splat(scope(kept.term), lanes_));
        }
        PrefetchStores(scope, stores);
        streaming_.Write(scope, stores);
        state.EndRound(chunk, 1);
      };
      if (shift) return ForShiftedChunks(outer, sweep, shift, first, last, step);
      ForChunks(outer, sweep.length, first, last, step, sweep.reverse);
    });
    return state.Totals();
  }

  Terms& terms_;
  PlanBuilder& plan_;
  FusedKernel kernel_;
  const int lanes_;
  Streaming streaming_;
  const bool folds_rows_;
  Index shift_;  // How many lanes come before a row's first column.
  std::vector<Kept> kept_;
  std::set<BufferId> ahead_;
  std::set<BufferId> next_row_;
  int rows_ahead_ = 1;
};

}  // namespace

Job Generate(Launcher& launcher, FusedKernel kernel, const HostRowSweep& schedule) {
  const auto generator = std::make_shared<RowGenerator>(launcher, std::move(kernel), schedule);
  return {.tasks = generator->Tasks(), .emit = std::bind_front(&RowGenerator::Emit, generator)};
}

}  // namespace kiln
