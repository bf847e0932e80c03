#include <algorithm>
#include <array>

#include "kiln/codegen/fusion/layout_rules.h"
#include "kiln/codegen/schedule/indexing/atomic_cells.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;

constexpr int kThreads = 256;
constexpr int kBatch = 4;  // Elements whose loads a thread has in flight.
constexpr int kRound = kThreads * kBatch;
constexpr int64_t kSharedBytes = 32 << 10;
// A block that applies more updates than this leaves too much of the GPU idle.
constexpr int64_t kMostBlockUpdates = 1 << 14;

// One of a thread's elements. It is moved back into range if it does not exist.
struct Element {
  Value line;
  Value position;
  Value exists;
};

// What both schedules do to a batch of elements, wherever their cells are.
class CellTraffic {
 public:
  // Gives the first word of the cell for an element's line and a position of the result.
  using Locate = std::function<Value(const Element&, Value position)>;

  CellTraffic(KernelBuilder& b, const Scatter& scatter, const AtomicCells& cells, MemoryId memory,
              Locate locate)
      : b_(b), scatter_(scatter), cells_(cells), memory_(memory), locate_(std::move(locate)) {}

  // Only destinations in [first, first + span) count.
  void Apply(std::span<const Element> updates, int round, Value first, Value span,
             Value shift) const {
    const AxisView::Place place = scatter_.OnLine(scatter_.length);
    const TermId destination = scatter_.At(scatter_.destination, place);
    const TermId update = scatter_.At(scatter_.update, place);
    const bool needs_update = scatter_.kind != ScatterKind::kAssign;
    std::vector<Scope> scopes =
        Preload(updates, std::array{destination, needs_update ? update : destination});
    for (size_t i = 0; i < updates.size(); ++i) {
      const Value position = scopes[i](destination);
      const Value value = needs_update ? scopes[i](update) : Value();
      b_.If(updates[i].exists & (Convert(position - first, kU64) < Convert(span, kU64)), [&] {
        cells_.Update(memory_, locate_(updates[i], position), shift, round, updates[i].position,
                      value);
      });
    }
  }

  void Write(std::span<const Element> elements, const Extent& copies, const Extent& stride) const {
    const AxisView::Place place = scatter_.OnLine(scatter_.extent);
    const TermId base = scatter_.At(scatter_.base, place);
    const TermId update = scatter_.At(scatter_.update, scatter_.OnLine(scatter_.length));
    const Results results = scatter_.ResultsAt(place);
    std::vector<Scope> scopes = Preload(elements, {&base, 1});
    for (size_t i = 0; i < elements.size(); ++i) {
      const Element& element = elements[i];
      const auto update_at = [&](Value position) {
        return ScopeAt(b_, scatter_.terms, element.line, position)(update);
      };
      b_.If(element.exists, [&] {
        const Value total = cells_.Total(memory_, locate_(element, element.position), copies,
                                         stride, scopes[i](base), update_at);
        scopes[i].Write(results.Evaluate(scopes[i], std::array{total}));
      });
    }
  }

 private:
  std::vector<Scope> Preload(std::span<const Element> elements,
                             std::span<const TermId> roots) const {
    std::vector<Scope> scopes;
    for (const Element& element : elements) {
      scopes.push_back(ScopeAt(b_, scatter_.terms, element.line, element.position));
      scopes.back().Preload(roots);
    }
    return scopes;
  }

  KernelBuilder& b_;
  const Scatter& scatter_;
  const AtomicCells& cells_;
  MemoryId memory_;
  Locate locate_;
};

// A thread's batch of the `count` elements that are numbered from `first`.
std::vector<Element> Batch(Value first, Value count, const std::function<Element(Value)>& element) {
  std::vector<Element> batch;
  for (int i = 0; i < kBatch; ++i) {
    const Value number = first + Convert(first.builder().Thread(), first.dtype()) + i * kThreads;
    batch.push_back(element(Min(number, count - 1)));
    batch.back().exists = Both(batch.back().exists, number < count);
  }
  return batch;
}

// A block has the cells of a window of a few lines in shared memory, and reads all of those lines'
// updates. It takes one launch, and touches the result once.
class InWindows {
 public:
  explicit InWindows(const Scatter& scatter)
      : scatter_(scatter),
        plan_(scatter.plan),
        cells_(scatter, plan_.Min(scatter.length, kMostBlockUpdates), /*in_shared_memory=*/true) {
    const Extent room = plan_.FloorDiv(kSharedBytes / SizeOf(cells_.word_type()), cells_.words());
    // Lines that are neighbours in memory go together, so that whole sectors are used.
    const Extent fewest = plan_.Min(scatter.inner, 8);
    // Small problems are cut finer, since one block would take them in many rounds.
    const Extent share =
        plan_.CeilDiv(scatter.lines() * scatter.extent, plan_.target().sm_limits().multiprocessors);
    const Extent cells = plan_.Min(room, plan_.Max(share, kRound));
    window_ = plan_.Min(scatter.extent, plan_.FloorDiv(cells, fewest));
    const Extent filling = plan_.FloorDiv(cells, plan_.Max(window_, scatter.length));
    width_ = plan_.Min(scatter.lines(), plan_.Max(fewest, filling));
    windows_ = plan_.CeilDiv(scatter.extent, window_);
  }

  // 0 or 1. Reading the updates for each window must cost no more than the window itself.
  Extent Suits() const {
    const Extent is_sparse = plan_.LessEqual(scatter_.length, window_ * 2);
    const Extent is_cheap = plan_.LessEqual(windows_, 2);
    return plan_.LessEqual(scatter_.length * width_, kMostBlockUpdates) *
           plan_.Max(is_sparse, is_cheap);
  }

  void AddLaunch(const Extent& wanted) const {
    scatter_.LaunchBlocks("scatter in shared memory",
                          plan_.CeilDiv(scatter_.lines(), width_) * windows_ * wanted, kThreads,
                          [&](KernelBuilder& b) { Emit(b); });
  }

 private:
  void Emit(KernelBuilder& b) const {
    const DType word = cells_.word_type();
    const Extent used = window_ * width_ * cells_.words();
    const MemoryId memory = b.Shared(word, used.AsConstant().value_or(kSharedBytes / SizeOf(word)));
    const Value width = b.Int(width_, kI32);
    const Value first_line = Wide(b.Block() / b.Int(windows_, kI32)) * b.Int(width_);
    const Value first = Wide(b.Block() % b.Int(windows_, kI32)) * b.Int(window_);
    const bool is_across = scatter_.inner != 1;
    const auto for_batches = [&](const Extent& count, Value start, const Extent& end,
                                 const std::function<void(std::span<const Element>)>& body) {
      const Value each = b.Int(count, kI32);
      const auto element = [&](Value number) -> Element {
        const Value line = first_line + Wide(is_across ? number % width : number / each);
        const Value position = start + Wide(is_across ? number / width : number % each);
        return {Min(line, b.Int(scatter_.lines() - 1)), Min(position, b.Int(end - 1)),
                (line < b.Int(scatter_.lines())) & (position < b.Int(end))};
      };
      b.For(0, each * width, kRound, [&](Value done) { body(Batch(done, each * width, element)); });
    };
    const CellTraffic traffic(b, scatter_, cells_, memory, [&](const Element& of, Value position) {
      const Value line = Convert(of.line - first_line, kI32);
      const Value place = Convert(position - first, kI32);
      const Value cell = is_across ? place * width + line : line * b.Int(window_, kI32) + place;
      return cell * b.Int(cells_.words(), kI32);
    });

    b.For(
        b.Thread(), b.Int(used, kI32), kThreads,
        [&](Value at) { b.Store(memory, at, Zero(b, word)); }, /*unroll=*/4);
    b.Barrier();
    const Value span = Min(b.Int(window_), b.Int(scatter_.extent) - first);
    for (int round = 0; round < cells_.rounds(); ++round) {
      for_batches(scatter_.length, Zero(b, kI64), scatter_.length,
                  [&](auto updates) { traffic.Apply(updates, round, first, span, Zero(b, kI32)); });
      b.Barrier();
    }
    for_batches(window_, first, scatter_.extent,
                [&](auto elements) { traffic.Write(elements, 1, 0); });
  }

  const Scatter& scatter_;
  PlanBuilder& plan_;
  AtomicCells cells_;
  Extent window_;  // Positions that a block has.
  Extent width_;   // Lines that it has.
  Extent windows_;
};

// Every element of the result has a cell in global memory, and each round is a launch.
void InGlobalMemory(const Scatter& scatter, const Extent& wanted) {
  if (wanted == 0) return;
  // Atomics on one address take turns, so a small histogram is summed in several copies.
  constexpr int64_t kMostCopies = 64;
  constexpr int64_t kUncontendedCells = 1 << 15;
  PlanBuilder& plan = scatter.plan;
  const AtomicCells cells(scatter, scatter.length, /*in_shared_memory=*/false);
  const Extent elements = scatter.lines() * scatter.extent;
  const Extent copies = scatter.kind == ScatterKind::kAdd
                            ? plan.Min(plan.CeilDiv(kUncontendedCells, elements), kMostCopies)
                            : 1;
  const Extent stride = elements * cells.words();
  const BufferId buffer = plan.AddTemporary(cells.word_type(), stride * copies * wanted);

  using Body = std::function<void(KernelBuilder&, const CellTraffic&, std::span<const Element>)>;
  const auto launch = [&](const char* name, const Extent& count, const Body& body) {
    const Extent total = scatter.lines() * count;
    scatter.LaunchBlocks(
        name, plan.CeilDiv(total, kRound) * wanted, kThreads, [&](KernelBuilder& b) {
          const DType dtype = Scope(b, scatter.terms, 1).CounterType(total);
          const Value inner = b.Int(scatter.inner, dtype);
          const auto element = [&](Value number) -> Element {
            const Value row = number / inner;
            const Value outer = scatter.outer == 1 ? Zero(b, dtype) : row / b.Int(count, dtype);
            return {outer * inner + number % inner, row - outer * b.Int(count, dtype)};
          };
          const auto locate = [&](const Element& of, Value position) {
            const Value row = Wide(of.line / inner) * b.Int(scatter.extent) + Wide(position);
            return (row * Wide(inner) + Wide(of.line % inner)) * b.Int(cells.words());
          };
          body(b, CellTraffic(b, scatter, cells, b.Bind(buffer), locate),
               Batch(Convert(b.Block(), dtype) * kRound, b.Int(total, dtype), element));
        });
  };
  plan.AddZero(buffer);
  for (int round = 0; round < cells.rounds(); ++round) {
    launch("scatter by atomics", scatter.length,
           [&](KernelBuilder& b, const CellTraffic& traffic, std::span<const Element> updates) {
             const Value shift = Wide(b.Block() % b.Int(copies, kI32)) * b.Int(stride);
             traffic.Apply(updates, round, Zero(b, kI64), b.Int(scatter.extent), shift);
           });
  }
  launch("finish a scatter", scatter.extent,
         [&](KernelBuilder&, const CellTraffic& traffic, std::span<const Element> results) {
           traffic.Write(results, copies, stride);
         });
}

}  // namespace

void ScatterElementsOnCuda(const Scatter& scatter) {
  const InWindows windows(scatter);
  const Extent in_windows = windows.Suits();
  windows.AddLaunch(in_windows);
  InGlobalMemory(scatter, (1 - in_windows) * scatter.plan.LessEqual(1, scatter.extent));
}

}  // namespace kiln
