#include <algorithm>
#include <array>
#include <bit>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/indexing/inversion.h"
#include "kiln/codegen/ir/real.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;

// A float sum of up to this many terms meets its bound however it rounds.
constexpr int64_t kLongestPlainSum = 32;
constexpr int64_t kShortestWindow = 4096;
constexpr int kListedWindowBits = 15;
constexpr int64_t kShortestPart = 1 << 15;
constexpr int64_t kMostTasks = 32;
constexpr int kPrefetchBytes = 4096;

// The running values of some elements of the result, in the thread's scratch. A long sum of f32 is
// kept in f64, and one of f64 beside its rounding errors.
class Cells {
 public:
  Cells(KernelBuilder& b, const Scatter& scatter, const Extent& count) : b_(b), scatter_(scatter) {
    const bool is_long = scatter.SumsFloats() && !IsBelow(scatter.length, kLongestPlainSum + 1);
    dtype_ = is_long ? kF64 : scatter.dtype;
    values_ = b.ThreadScratch(dtype_, count);
    if (is_long && scatter.dtype == kF64) errors_ = b.ThreadScratch(kF64, count);
  }

  void Set(Value at, Value value) const {
    b_.Store(values_, at, Convert(value, dtype_));
    if (errors_) b_.Store(*errors_, at, Zero(b_, kF64, value.lanes()));
  }

  void Update(Value at, Value update, Value mask) const {
    const Value old = b_.Load(values_, at, update.lanes(), {.mask = mask});
    const Value next = scatter_.Combine(old, Convert(update, dtype_));
    b_.Store(values_, at, next, {.mask = mask});
    if (!errors_) return;
    const Value added = next - old;
    const Value error = (old - (next - added)) + (update - added);
    b_.Store(*errors_, at, b_.Load(*errors_, at, update.lanes(), {.mask = mask}) + error,
             {.mask = mask});
  }

  Value Get(Value at, int lanes) const {
    const Value value = Convert(b_.Load(values_, at, lanes), scatter_.dtype);
    if (!errors_) return value;
    const Value error = b_.Load(*errors_, at, lanes);
    return Select(ir::IsFinite(error) & Ne(error, 0.0), value + error, value);
  }

 private:
  KernelBuilder& b_;
  const Scatter& scatter_;
  DType dtype_;
  MemoryId values_;
  std::optional<MemoryId> errors_;
};

// A task takes a group of lines: one, or a vector of those that are neighbours in memory. Where the
// updates are sparse it takes only a window of the result, and where they are dense and the lines
// few, only a part of the updates. So that windows of a long line can stay in the cache, a first
// launch lists the updates of each.
class HostElements {
 public:
  explicit HostElements(const Scatter& scatter)
      : scatter_(scatter),
        plan_(scatter.plan),
        across_(scatter.inner != 1),
        lanes_(LanesFor(scatter)),
        width_(across_ ? lanes_ : 1),
        chunks_(plan_.CeilDiv(scatter.inner, width_)),
        groups_(scatter.outer * chunks_),
        is_listed_(across_ ? 0
                           : plan_.LessEqual(8 << kListedWindowBits, scatter.extent) *
                                 plan_.LessEqual(1024, scatter.length) *
                                 plan_.LessEqual(scatter.length * 4, scatter.extent)),
        window_(plan_.Min(plan_.CeilDiv(scatter.extent, lanes_) * lanes_,
                          plan_.Max(scatter.length * 16 * (1 - is_listed_) +
                                        is_listed_ * (1 << kListedWindowBits),
                                    kShortestWindow))),
        parts_(PartCount()),
        base_(scatter.At(scatter.base, CellPlace())),
        results_(scatter.ResultsAt(CellPlace())),
        streaming_(scatter.launcher, scatter.kernel) {}

  void AddLaunches() {
    const Extent is_split = plan_.LessEqual(2, parts_);
    partials_ = plan_.AddTemporary(scatter_.dtype, groups_ * parts_ * window_ * width_ * is_split);
    const auto finish = [&](KernelBuilder& b) { streaming_.Finish(b); };
    const Extent windows = plan_.CeilDiv(scatter_.extent, window_);
    if (is_listed_ != 0) lists_ = ListByWindow(windows);
    scatter_.LaunchTasks(
        "scatter in order", groups_ * windows * parts_,
        scatter_.lines() * (scatter_.extent * 8 + scatter_.length * 32),
        [&](KernelBuilder& b, Value task) { Apply(b, task, windows); }, finish);
    const Extent stretches = plan_.CeilDiv(scatter_.extent, kShortestWindow);
    scatter_.LaunchTasks(
        "combine the parts of a scatter", groups_ * stretches * is_split,
        scatter_.lines() * scatter_.extent * parts_ * 4,
        [&](KernelBuilder& b, Value task) { Merge(b, task, stretches); }, finish);
  }

 private:
  static int LanesFor(const Scatter& scatter) {
    const int lanes = scatter.plan.target().vector_bytes() / std::max(SizeOf(scatter.dtype), 4);
    if (scatter.inner == 1 || !IsBelow(scatter.inner, lanes)) return lanes;
    return std::bit_ceil<unsigned>(scatter.inner.constant());
  }

  // Each part has a whole copy of the line, so there is then only one window.
  Extent PartCount() const {
    if (scatter_.kind == ScatterKind::kAssign) return 1;
    const Extent worthwhile =
        plan_.FloorDiv(scatter_.length, plan_.Max(scatter_.extent * 8, kShortestPart));
    return plan_.Max(plan_.Min(worthwhile, plan_.FloorDiv(kMostTasks, groups_)), 1);
  }

  Inversion ListByWindow(const Extent& windows) const {
    Scatter coarse = scatter_;
    coarse.extent = windows;
    coarse.destination = scatter_.terms.Apply(
        Op::kShr,
        {scatter_.destination, scatter_.terms.Constant(kI64, int64_t{kListedWindowBits})});
    return Invert(coarse, is_listed_ * plan_.LessEqual(1, groups_));
  }

  // Visits the positions of the updates that a task must look at.
  void ForUpdates(KernelBuilder& b, Value outer, Value window, Value part,
                  const std::function<void(Value)>& body) const {
    const Value length = b.Int(scatter_.length);
    const Value share = b.Int(plan_.CeilDiv(scatter_.length, parts_));
    const Value first = part * share;
    const Value last = Min(first + share, length);
    if (!lists_) return b.For(first, last, 1, body);
    const Value is_listed = Ne(b.Int(is_listed_), 0);
    const auto listed_or = [&](BufferId buffer, Value at, Value otherwise) {
      return Select(is_listed, Wide(b.Load(b.Bind(buffer), at, 1, {.mask = is_listed})), otherwise);
    };
    const Value list = lists_->ListOf(outer);
    const Value start = lists_->StartAt(b, outer, window);
    const Value begin = listed_or(lists_->starts, start, first);
    b.For(begin, listed_or(lists_->starts, start + 1, last), 1,
          [&](Value entry) { body(listed_or(lists_->order, list * length + entry, entry)); });
  }

  AxisView::Place CellPlace() const {
    if (across_) return scatter_.AcrossLines(scatter_.extent, lanes_);
    return {scatter_.terms.Axis(kRowSlot, scatter_.outer),
            Chunked(scatter_.terms, plan_, scatter_.extent, lanes_)};
  }

  Scope GroupScope(KernelBuilder& b, Value group) const {
    Scope scope(b, scatter_.terms, lanes_);
    scope.Bind(kRowSlot, group / b.Int(chunks_));
    if (across_) scope.BindChunk(group % b.Int(chunks_), 0, scatter_.inner);
    return scope;
  }

  // Visits the vectors of `count` positions from `first`, with the offset of each among them.
  void ForCells(const Scope& group, Value first, const Extent& count,
                const std::function<void(Scope&, Value)>& body) const {
    KernelBuilder& b = group.builder();
    const Value last = Min(first + b.Int(count), b.Int(scatter_.extent));
    if (!across_) {
      return ForChunks(group, scatter_.extent, first / lanes_, (last + (lanes_ - 1)) / lanes_,
                       [&](Scope& scope, Value chunk) { body(scope, chunk * lanes_ - first); });
    }
    b.For(first, last, 1, [&](Value position) {
      Scope scope = group.Nested();
      scope.Bind(kColumnSlot, position);
      body(scope, (position - first) * lanes_);
    });
  }

  void TakeUpdates(const Scope& group, Value outer, const Cells& cells, Value first,
                   Value part) const {
    KernelBuilder& b = group.builder();
    const AxisView::Place place = scatter_.AcrossLines(scatter_.length, width_);
    const TermId destination = scatter_.At(scatter_.destination, place);
    const TermId update = scatter_.At(scatter_.update, place);
    const Value span = Min(b.Int(window_), b.Int(scatter_.extent) - first);
    ForUpdates(b, outer, first >> kListedWindowBits, part, [&](Value position) {
      Scope scope = group.Nested();
      scope.Bind(kColumnSlot, position);
      const Value cell = scope(destination) - first;
      const Value is_ours = Convert(cell, kU64) < Convert(span, kU64);
      b.If(AnyLane(is_ours), [&] {
        const Value value = Splat(scope(update), width_);
        if (cell.lanes() == 1) return cells.Update(cell * width_, value, {});
        cells.Update(cell * width_ + b.LaneIndex({kI64, width_}), value, is_ours);
      });
    });
  }

  void Write(Scope& scope, Value total) const {
    streaming_.Write(scope, results_.Evaluate(scope, std::array{total}));
  }

  void Apply(KernelBuilder& b, Value task, const Extent& windows) const {
    const Cells cells(b, scatter_, window_ * width_);
    const Value part = task % b.Int(parts_);
    const Value first = task / b.Int(parts_) % b.Int(windows) * b.Int(window_);
    const Value number = task / b.Int(parts_ * windows);
    const Scope group = GroupScope(b, number);
    ForCells(group, first, window_, [&](Scope& scope, Value at) {
      const Value identity = scatter_.Identity(b, {scatter_.dtype, lanes_});
      if (!across_ && streaming_.IsWorthPrefetching()) {
        for (const TermId id : scatter_.terms.Find({&base_, 1}, TermKind::kLoad)) {
          scope.Prefetch(scatter_.terms[id].id, scatter_.terms[id].index, kPrefetchBytes);
        }
      }
      cells.Set(at, Select(Eq(part, 0), scope(base_), identity));
    });
    TakeUpdates(group, number, cells, first, part);
    const Value size = b.Int(window_ * width_);
    const auto write = [&] {
      ForCells(group, first, window_,
               [&](Scope& scope, Value at) { Write(scope, cells.Get(at, lanes_)); });
    };
    b.If(Eq(b.Int(parts_), 1), write, [&] {
      b.For(0, size, lanes_,
            [&](Value at) { b.Store(b.Bind(partials_), task * size + at, cells.Get(at, lanes_)); });
    });
  }

  void Merge(KernelBuilder& b, Value task, const Extent& stretches) const {
    const Value group = task / b.Int(stretches);
    const Value first = task % b.Int(stretches) * kShortestWindow;
    const Value parts = b.Int(parts_);
    ForCells(GroupScope(b, group), first, kShortestWindow, [&](Scope& scope, Value at) {
      const ir::Variable total = b.Var(scatter_.Identity(b, {scatter_.dtype, lanes_}));
      b.For(group * parts, group * parts + parts, 1, [&](Value part) {
        const Value offset = (part * b.Int(window_) + first) * width_ + at;
        total.Set(scatter_.Combine(total.Get(), b.Load(b.Bind(partials_), offset, lanes_)));
      });
      Write(scope, total.Get());
    });
  }

  const Scatter& scatter_;
  PlanBuilder& plan_;
  bool across_;  // Whether lanes hold neighbouring lines, rather than neighbouring positions.
  int lanes_;
  int width_;      // Lines in a group.
  Extent chunks_;  // Groups along `inner`.
  Extent groups_;
  Extent is_listed_;  // 0 or 1.
  Extent window_;     // A multiple of the lanes.
  Extent parts_;
  TermId base_;
  Results results_;
  Streaming streaming_;
  BufferId partials_ = 0;
  std::optional<Inversion> lists_;
};

}  // namespace

void ScatterElementsOnHost(const Scatter& scatter) { HostElements(scatter).AddLaunches(); }

}  // namespace kiln
