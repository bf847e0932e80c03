#include <algorithm>
#include <array>

#include "kiln/codegen/generate/indexing/atomic_cells.h"
#include "kiln/codegen/generate/indexing/digit_counts.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;
using Cell = AtomicCells::Cell;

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
  // Gives the cell for an element's line and a position of the result.
  using Locate = std::function<Cell(const Element&, Value position)>;

  CellTraffic(KernelBuilder& b, const Scatter& scatter, const AtomicCells& cells, Locate locate)
      : b_(b), scatter_(scatter), cells_(cells), locate_(std::move(locate)) {}

  // Calls `visit` for each update whose destination is in [first, first + span).
  using Visitor = std::function<void(const Element&, Value destination, Value update)>;
  void ForUpdates(std::span<const Element> updates, Value first, Value span,
                  const Visitor& visit) const {
    const AxisView::Place place = scatter_.OnLine(scatter_.length);
    const TermId destination = scatter_.At(scatter_.destination, place);
    const TermId update = scatter_.At(scatter_.update, place);
    const bool needs_update = scatter_.kind != ScatterKind::kAssign;
    std::vector<Scope> scopes =
        Preload(updates, std::array{destination, needs_update ? update : destination});
    for (size_t i = 0; i < updates.size(); ++i) {
      const Value position = scopes[i](destination);
      const Value value = needs_update ? scopes[i](update) : Value();
      b_.If(updates[i].exists & (Convert(position - first, kU64) < Convert(span, kU64)),
            [&] { visit(updates[i], position, value); });
    }
  }

  void Apply(std::span<const Element> updates, int round, Value first, Value span,
             Value shift) const {
    ForUpdates(updates, first, span, [&](const Element& element, Value destination, Value update) {
      cells_.Update(locate_(element, destination), shift, round, element.position, update);
    });
  }

  // With `in_use`, only the cells of the elements for which it holds are read.
  void Write(std::span<const Element> elements, const Extent& copies, const Extent& stride,
             std::span<const Value> in_use = {}) const {
    const AxisView::Place place = scatter_.OnLine(scatter_.extent);
    const TermId base = scatter_.At(scatter_.base, place);
    const TermId update = scatter_.At(scatter_.update, scatter_.OnLine(scatter_.length));
    const Results results = scatter_.ResultsAt(place);
    std::vector<Scope> scopes = Preload(elements, {&base, 1});
    // Finding a sparse cell takes a load, and these should be in flight together.
    std::vector<Cell> cells;
    cells.reserve(elements.size());
    for (const Element& element : elements) cells.push_back(locate_(element, element.position));
    for (size_t i = 0; i < elements.size(); ++i) {
      const Element& element = elements[i];
      const auto update_at = [&](Value position) {
        return ScopeAt(b_, scatter_.terms, element.line, position)(update);
      };
      b_.If(element.exists, [&] {
        const ir::Variable total = b_.Var(scopes[i](base));
        b_.If(in_use.empty() ? Value() : in_use[i],
              [&] { total.Set(cells_.Total(cells[i], copies, stride, total.Get(), update_at)); });
        scopes[i].Write(results.Evaluate(scopes[i], std::array{total.Get()}));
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
        plan_.CeilDiv(scatter.lines() * scatter.extent, plan_.target().gpu().multiprocessors);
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
    const CellTraffic traffic(b, scatter_, cells_, [&](const Element& of, Value position) {
      const Value line = Convert(of.line - first_line, kI32);
      const Value place = Convert(position - first, kI32);
      const Value cell = is_across ? place * width + line : line * b.Int(window_, kI32) + place;
      return Cell{memory, cell * b.Int(cells_.words(), kI32), b.Int(1, kI32)};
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

// Every element of the result has a cell in global memory, and each round is a launch. Where the
// updates are sparse, only their destinations have cells, and a bitmap tells which those are.
class InGlobalMemory {
 public:
  InGlobalMemory(const Scatter& scatter, const Extent& wanted)
      : scatter_(scatter),
        plan_(scatter.plan),
        wanted_(wanted),
        cells_(scatter, scatter.length, /*in_shared_memory=*/false),
        elements_(scatter.lines() * scatter.extent),
        is_sparse_(plan_.LessEqual(scatter.length * 16, scatter.extent) *
                   plan_.LessEqual(kUncontendedCells, elements_) *
                   plan_.LessEqual(scatter.lines() * scatter.length, INT32_MAX)),
        cell_count_(
            plan_.Min(elements_, scatter.lines() * scatter.length + elements_ * (1 - is_sparse_))),
        bitmap_words_(plan_.CeilDiv(elements_, 32 * kRound) * kRound * is_sparse_),
        copies_(scatter.kind == ScatterKind::kAdd
                    ? plan_.Min(plan_.CeilDiv(kUncontendedCells, elements_), kMostCopies)
                    : 1),
        stride_(cell_count_ * cells_.words()),
        words_(plan_.AddTemporary(cells_.word_type(), stride_ * copies_ * wanted)),
        survey_(plan_.AddTemporary(kI32, (kBitmapAt + bitmap_words_ * 2) * wanted)) {}

  void AddLaunches() const {
    const Extent batches = BatchesOf(scatter_.length);
    const Extent resident = 8 * plan_.target().gpu().multiprocessors;
    if (scatter_.SumsFloats() || is_sparse_ != 0) {
      plan_.AddZero(survey_);
      const Extent blocks =
          plan_.Min(BatchesOf(plan_.Max(scatter_.length, scatter_.extent)), resident);
      Launch("prepare a scatter", blocks, [&](KernelBuilder& b) { Prepare(b, blocks); });
    } else {
      plan_.AddZero(words_);
    }
    Launch("number the cells in use", plan_.FloorDiv(bitmap_words_, kRound),
           [&](KernelBuilder& b) { NumberCells(b); });
    if (scatter_.SumsFloats()) {
      // Few blocks, since they usually find nothing to do.
      const Extent blocks = plan_.Min(batches, resident);
      Launch("find each sum's largest term", blocks, [&](KernelBuilder& b) {
        b.If(Eq(CommonPeak(b), 0), [&] {
          ForBatches(b, blocks,
                     [&](Value batch) { Apply(b, batch, 0, Zero(b, kI64), scatter_.extent); });
        });
      });
    }
    const Extent passes = Passes();
    const Extent window = plan_.CeilDiv(scatter_.extent, passes);
    Launch("scatter by atomics", batches * passes, [&](KernelBuilder& b) {
      const Value pass = passes == 1 ? Zero(b, kI32) : b.Block() / b.Int(batches, kI32);
      Apply(b, b.Block() - pass * b.Int(batches, kI32), cells_.rounds() - 1,
            Wide(pass) * b.Int(window), window);
    });
    Launch("finish a scatter", BatchesOf(scatter_.extent), [&](KernelBuilder& b) { Finish(b); });
  }

 private:
  // Atomics on one address take turns, so a small histogram is summed in several copies.
  static constexpr int64_t kMostCopies = 64;
  static constexpr int64_t kUncontendedCells = 1 << 15;
  static constexpr int64_t kCachedCells = 1 << 20;
  // The survey has the exponents' bounds, a count of cells, the bitmap, and then for each word of
  // the bitmap the number of its first cell.
  static constexpr int kBounds = 2;
  static constexpr int kCountAt = 2;
  static constexpr int kBitmapAt = 4;

  void Launch(const char* name, const Extent& blocks,
              const std::function<void(KernelBuilder&)>& body) const {
    scatter_.LaunchBlocks(name, blocks * wanted_, kThreads, body);
  }

  // Neighbouring lines are taken in slabs, so narrow that their cells stay in the cache.
  Extent SlabWidth() const {
    const Extent widest = plan_.Max(plan_.FloorDiv(kCachedCells / 32, scatter_.extent), 1) * 32;
    const Extent even = plan_.CeilDiv(scatter_.inner, plan_.CeilDiv(scatter_.inner, widest));
    return scatter_.inner == 1 ? 1 : plan_.Min(plan_.CeilDiv(even, 8) * 8, scatter_.inner);
  }
  Extent Slabs() const {
    return scatter_.inner == 1 ? 1 : plan_.CeilDiv(scatter_.inner, SlabWidth());
  }
  // Where even a slab's cells outgrow the cache, each pass over the updates serves a window of
  // them.
  Extent Passes() const {
    constexpr int64_t kCachedBytes = 20 << 20;
    constexpr int64_t kMostPasses = 8;
    const Extent needed =
        plan_.CeilDiv(scatter_.extent * SlabWidth() * SizeOf(cells_.word_type()), kCachedBytes);
    const Extent pays =
        plan_.LessEqual(needed, kMostPasses) * plan_.LessEqual(scatter_.extent, scatter_.length);
    return plan_.Max(needed * pays, 1);
  }
  Extent SlotsOf(const Extent& count) const {
    return scatter_.outer * Slabs() * count * SlabWidth();
  }
  Extent BatchesOf(const Extent& count) const { return plan_.CeilDiv(SlotsOf(count), kRound); }

  // Some of the elements of lines that have `count` positions.
  std::vector<Element> BatchAt(KernelBuilder& b, Value batch, const Extent& count) const {
    const DType dtype = Scope(b, scatter_.terms, 1).CounterType(SlotsOf(count));
    const Value inner = b.Int(scatter_.inner, dtype);
    const Value width = b.Int(SlabWidth(), dtype);
    const bool is_one_slab = scatter_.outer * Slabs() == 1;
    const auto element = [&](Value number) -> Element {
      const Value row = number / width;
      const Value slab = is_one_slab ? Zero(b, dtype) : row / b.Int(count, dtype);
      const Value across = slab % b.Int(Slabs(), dtype) * width + number % width;
      return {slab / b.Int(Slabs(), dtype) * inner + Min(across, inner - 1),
              row - slab * b.Int(count, dtype), across < inner};
    };
    return Batch(Convert(batch, dtype) * kRound, b.Int(SlotsOf(count), dtype), element);
  }

  void ForBatches(KernelBuilder& b, const Extent& blocks,
                  const std::function<void(Value)>& body) const {
    b.For(Wide(b.Block()), b.Int(BatchesOf(scatter_.length)), b.Int(blocks), body);
  }

  Value NumberOf(KernelBuilder& b, const Element& of, Value position) const {
    const Value inner = b.Int(scatter_.inner, of.line.dtype());
    const Value row = Wide(of.line / inner) * b.Int(scatter_.extent) + Wide(position);
    return row * Wide(inner) + Wide(of.line % inner);
  }

  static Value BitOf(Value number) { return 1 << Convert(number & 31, kI32); }
  static Value WordAt(Value number) { return kBitmapAt + (number >> 5); }
  Value IsSparse(KernelBuilder& b) const { return Ne(b.Int(is_sparse_), 0); }
  Value IfSparse(KernelBuilder& b, Value at) const {
    return b.Load(b.Bind(survey_), at, 1, {.mask = IsSparse(b)});
  }

  // The cells lie in a plane for each word, since most updates touch only one.
  Cell CellOf(KernelBuilder& b, Value number, Value common_peak) const {
    if (is_sparse_ != 0) {
      const Value earlier = IfSparse(b, WordAt(number)) & (BitOf(number) - 1);
      const Value first = IfSparse(b, WordAt(number) + b.Int(bitmap_words_));
      number = Select(IsSparse(b), Wide(first + Unary(ir::Opcode::kPopcount, earlier)), number);
    }
    return {b.Bind(words_), number, b.Int(cell_count_), common_peak};
  }

  Value CommonPeak(KernelBuilder& b) const {
    if (!scatter_.SumsFloats()) return {};
    return cells_.CommonPeak({b.Load(b.Bind(survey_), 0), b.Load(b.Bind(survey_), 1)});
  }

  CellTraffic Traffic(KernelBuilder& b, Value common_peak) const {
    return {b, scatter_, cells_, [this, &b, common_peak](const Element& of, Value position) {
              return CellOf(b, NumberOf(b, of, position), common_peak);
            }};
  }

  // Clears the cells, and fills in the survey.
  void Prepare(KernelBuilder& b, const Extent& blocks) const {
    const MemoryId survey = b.Bind(survey_);
    const Value is_sparse = IsSparse(b);
    b.For(Wide(b.Block() * kThreads + b.Thread()), b.Int(stride_ * copies_),
          b.Int(blocks * kThreads),
          [&](Value at) { b.Store(b.Bind(words_), at, Zero(b, cells_.word_type())); });
    const auto claim = [&](const Element& element, Value destination, Value) {
      const Value number = NumberOf(b, element, destination);
      b.Assembly("red.global.or.b32 [%0], %1;", {},
                 std::array{b.Address(survey, WordAt(number)), BitOf(number)});
    };
    const TermId update = scatter_.At(scatter_.update, scatter_.OnLine(scatter_.length));
    const std::array bounds{b.Var(Zero(b, kI32)), b.Var(Zero(b, kI32))};
    b.If(scatter_.SumsFloats() ? Value() : is_sparse, [&] {
      ForBatches(b, blocks, [&](Value batch) {
        const std::vector<Element> updates = BatchAt(b, batch, scatter_.length);
        b.If(is_sparse, [&] {
          Traffic(b, {}).ForUpdates(updates, Zero(b, kI64), b.Int(scatter_.extent), claim);
        });
        if (!scatter_.SumsFloats()) return;
        for (const Element& element : updates) {
          const Tuple own = AtomicCells::ExponentBounds(
              ScopeAt(b, scatter_.terms, element.line, element.position)(update));
          for (int i = 0; i < kBounds; ++i) bounds[i].Set(Max(bounds[i].Get(), own[i]));
        }
      });
    });
    for (int i = 0; scatter_.SumsFloats() && i < kBounds; ++i) {
      const Value bound = FoldInWarp(Monoid::kMax, {bounds[i].Get()}, 1, kWarpSize)[0];
      b.If(Eq(b.LaneOfWarp(), 0) & (bound > b.Load(survey, i)), [&] {
        b.Assembly("red.global.max.s32 [%0], %1;", {}, std::array{b.Address(survey, i), bound});
      });
    }
  }

  // Where a block's cells go depends on timing, but nothing else does.
  void NumberCells(KernelBuilder& b) const {
    const MemoryId survey = b.Bind(survey_);
    const MemoryId first = b.Shared(kI32, 1);
    const Value at = kBitmapAt + Wide(b.Block()) * kRound + Wide(b.Thread() * kBatch);
    const ir::Access aligned{.alignment = kBatch * SizeOf(kI32)};
    const Prefixes counts =
        SumEarlier(Unary(ir::Opcode::kPopcount, b.Load(survey, at, kBatch, aligned)), kThreads);
    b.If(Eq(b.Thread(), 0),
         [&] { b.Store(first, 0, b.AtomicAdd(survey, kCountAt, counts.total[0])); });
    b.Barrier();
    b.Store(survey, at + b.Int(bitmap_words_), b.Load(first, 0) + counts.each[0], aligned);
  }

  void Apply(KernelBuilder& b, Value batch, int round, Value first, const Extent& count) const {
    const Value shift = Wide(b.Block() % b.Int(copies_, kI32)) * b.Int(stride_);
    Traffic(b, round == 0 ? Value() : CommonPeak(b))
        .Apply(BatchAt(b, batch, scatter_.length), round, first,
               Min(b.Int(count), b.Int(scatter_.extent) - first), shift);
  }

  void Finish(KernelBuilder& b) const {
    const std::vector<Element> elements = BatchAt(b, b.Block(), scatter_.extent);
    std::vector<Value> in_use;
    for (const Element& element : is_sparse_ == 0 ? std::span<const Element>() : elements) {
      const Value number = NumberOf(b, element, element.position);
      in_use.push_back(~IsSparse(b) | Ne(IfSparse(b, WordAt(number)) & BitOf(number), 0));
    }
    Traffic(b, CommonPeak(b)).Write(elements, copies_, stride_, in_use);
  }

  const Scatter& scatter_;
  PlanBuilder& plan_;
  Extent wanted_;
  AtomicCells cells_;
  Extent elements_;
  Extent is_sparse_;
  Extent cell_count_;
  Extent bitmap_words_;
  Extent copies_;
  Extent stride_;  // Between copies.
  BufferId words_;
  BufferId survey_;
};

}  // namespace

void ScatterElementsOnCuda(const Scatter& scatter) {
  const InWindows windows(scatter);
  const Extent in_windows = windows.Suits();
  windows.AddLaunch(in_windows);
  const Extent in_global = (1 - in_windows) * scatter.plan.LessEqual(1, scatter.extent);
  if (in_global != 0) InGlobalMemory(scatter, in_global).AddLaunches();
}

}  // namespace kiln
