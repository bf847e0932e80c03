// The weights are mma.sync's left operand, and each thread computes its own fragments of them. The
// order of a sum's terms is free, so a thread takes a run of neighbouring terms from both operands,
// where the instruction would interleave the four threads of a row. A block's warps share the sum.

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/sweep_state.h"
#include "kiln/codegen/product/cuda/product_kernels.h"
#include "kiln/codegen/product/cuda/run.h"

namespace kiln::cuda {
namespace {

constexpr int kLongestRun = 32;  // 16 bytes of 4-bit levels.
constexpr int kShortestRun = 8;
constexpr int kRunsPerStep = 4;

// The longest run that divides the sum, and still takes about one wide load.
int RunLength(Terms& terms, PlanBuilder& plan, const Factor& weights) {
  int length = std::gcd<int64_t>(weights.depth.extent.KnownFactor(), kLongestRun);
  while (length > kShortestRun &&
         Run(terms, plan, weights.value, weights.depth, length).loaded_bytes() >= 2 * kChunkBytes) {
    length /= 2;
  }
  return length;
}

class StreamedProduct {
 public:
  StreamedProduct(Launcher& launcher, const Factor& few, int most_rows, const Factor& weights,
                  const Result& result)
      : terms_(launcher.terms),
        plan_(launcher.plan),
        b_(plan_),
        few_(few),
        weights_(weights),
        result_(result),
        rows_(RoundUp(most_rows, kFragmentColumns)),
        length_(RunLength(terms_, plan_, weights)),
        steps_(plan_.FloorDiv(weights.depth.extent, kRunsPerStep * length_)) {
    // Every block reads all of the few rows, so with more of them it takes more columns.
    if (most_rows <= kFragmentColumns / 2) columns_ = kStripRows;
    const int64_t enough = plan_.target().gpu().multiprocessors * 9 / 10;
    const int64_t all = Typical(result.batch) * Typical(weights.outer.extent);
    while (columns_ > kStripRows && all / columns_ < enough) columns_ /= 2;
    warps_ = std::min<int64_t>(all / columns_ > 2 * enough ? 8 : resident_warps(), Typical(steps_));
  }

  void Launch() {
    const Extent tiles = plan_.CeilDiv(weights_.outer.extent, columns_);
    const Value batch = b_.Block() / Max(b_.Int(tiles, kI32), 1);
    const Value first = (b_.Block() - batch * b_.Int(tiles, kI32)) * columns_;
    const Sums sums(b_.LaneOfWarp(), kF32, columns_, rows_);
    const Value own_run = b_.LaneOfWarp() & 3;
    b_.For(b_.Thread() >> 5, b_.Int(steps_, kI32), warps_,
           [&](Value step) { AddStep(sums, batch, first, step * kRunsPerStep + own_run); });
    if (weights_.depth.extent.KnownFactor() % (kRunsPerStep * length_) != 0) {
      // In a last, short step, some threads have no run.
      const Value runs = b_.Int(*DivideExactly(weights_.depth.extent, length_), kI32);
      const Value whole = b_.Int(steps_, kI32) * kRunsPerStep;
      b_.If(Eq(b_.Thread() >> 5, warps_ - 1) & (whole < runs), [&] {
        AddStep(sums, batch, first, Min(whole + own_run, runs - 1), whole + own_run < runs);
      });
    }
    Finish(sums, batch, first);
    plan_.AddLaunch(b_,
                    {.schedule = Format("product, mma.sync on {} streamed {} columns a block",
                                        NameOf(few_.dtype), columns_),
                     .tasks = result_.batch * tiles * plan_.Min(result_.rows.extent, 1),
                     .block = {32 * warps_, columns_ == kStripRows ? 0 : resident_warps() / warps_},
                     .nodes = result_.epilogue.nodes});
  }

 private:
  struct Line {
    Scope scope;
    Run::Loaded loaded;
  };

  // The sums of many rows take most of a thread's registers.
  int resident_warps() const { return rows_ > 2 * kFragmentColumns ? 8 : 16; }

  // This thread's run of every eighth line. Lines past the end repeat the last one.
  std::deque<Line> Lines(const Factor& factor, Value batch, Value first, int count, Value run) {
    std::deque<Line> lines;
    for (int plus = 0; plus < count; plus += 8) {
      const auto& [slot, extent] = factor.outer;
      const Value line = first + (b_.LaneOfWarp() >> 2);
      Scope& scope = lines.emplace_back(Scope(b_, terms_, 1)).scope;
      scope.Bind(kBatchSlot, batch);
      if (extent.KnownFactor() % count == 0) {
        scope.Bind(slot, line, plus);
      } else {
        scope.Bind(slot, Min(line + plus, b_.Int(extent, kI32) - 1));
      }
      scope.Bind(kChunkSlot, run);
    }
    return lines;
  }

  void AddStep(const Sums& sums, Value batch, Value first, Value run, Value has_run = {}) {
    const auto words_of = [&](const Run& of, Line& line) {
      const Value words = of.Words(line.scope, line.loaded);
      return has_run ? Select(has_run, words, 0) : words;
    };
    const Run weight_run(terms_, plan_, weights_.value, weights_.depth, length_);
    const Run few_run(terms_, plan_, few_.value, few_.depth, length_);
    std::deque<Line> weights = Lines(weights_, batch, first, columns_, run);
    for (Line& line : weights) line.loaded = weight_run.Load(line.scope);
    std::vector<Value> few;
    for (Line& line : Lines(few_, batch, Int32(b_, 0), rows_, run)) {
      line.loaded = few_run.Load(line.scope);
      few.push_back(words_of(few_run, line));
    }
    const int words = length_ / 2;
    for (int strip = 0; strip < sums.strips(); ++strip) {
      const std::array halves{words_of(weight_run, weights[2 * strip]),
                              words_of(weight_run, weights[2 * strip + 1])};
      for (int i = 0; i < words; i += 2) {
        const Value left = Shuffle(halves, {i, words + i, i + 1, words + i + 1});
        for (int fragment = 0; fragment < sums.fragments(); ++fragment) {
          MultiplyFragment(sums.at(strip, fragment), left, few_.dtype, Lanes(few[fragment], i, 2),
                           few_.dtype);
        }
      }
    }
  }

  // Adds up the warps' sums, in order, and runs the epilogue.
  void Finish(const Sums& sums, Value batch, Value first) {
    const int pitch = columns_ + 4;  // Spreads a fragment over the banks.
    const ir::MemoryId shares = b_.Shared(kF32, warps_ * rows_ * pitch);
    const Value lane = b_.LaneOfWarp();
    const Value own = ((b_.Thread() >> 5) * rows_ + (lane & 3) * 2) * pitch + (lane >> 2);
    for (int strip = 0; strip < sums.strips(); ++strip) {
      for (int fragment = 0; fragment < sums.fragments(); ++fragment) {
        for (int i = 0; i < 4; ++i) {
          const int row = fragment * kFragmentColumns + i % 2;
          b_.Store(shares, own + (row * pitch + strip * kStripRows + i / 2 * 8),
                   Lane(sums.at(strip, fragment).Get(), i));
        }
      }
    }
    b_.Barrier();
    b_.For(b_.Thread(), b_.Int(result_.rows.extent, kI32) * columns_, 32 * warps_, [&](Value i) {
      const Value row = i / columns_;
      const Value column = i % columns_;
      Value sum = b_.Load(shares, row * pitch + column);
      for (int warp = 1; warp < warps_; ++warp) {
        sum = sum + b_.Load(shares, row * pitch + column + warp * rows_ * pitch);
      }
      Scope scope(b_, terms_, 1);
      scope.Bind(kBatchSlot, batch);
      scope.Bind(result_.rows.slot, row);
      scope.Bind(result_.columns.slot, first + column);
      scope.Restrict(first + column < b_.Int(result_.columns.extent, kI32));
      scope.DefineResult(result_.epilogue.result, sum);
      scope.Write(EvaluateMaps(scope, result_.epilogue.maps));
    });
  }

  Terms& terms_;
  PlanBuilder& plan_;
  KernelBuilder b_;
  const Factor& few_;
  const Factor& weights_;
  const Result& result_;
  const int rows_;
  const int length_;
  const Extent steps_;
  int columns_ = 4 * kStripRows;
  int warps_ = 0;
};

}  // namespace

int MostStreamedRows(const Terms& terms, const Target& target, const Factor& weights,
                     int64_t batch) {
  // With fewer columns than this, the sum must be shared among blocks.
  const int fewest = target.gpu().multiprocessors * kStripRows / 4;
  if (!IsNarrow(weights.dtype) || IsFp8(weights.dtype) || weights.is_transposed ||
      weights.depth.extent.KnownFactor() % kShortestRun != 0 ||
      batch * Typical(weights.outer.extent) < fewest) {
    return 0;
  }
  return IsPlainLoad(terms, weights.value) ? kStripRows : 2 * kStripRows;
}

void LaunchStreamed(Launcher& launcher, const Factor& few, int most_rows, const Factor& weights,
                    const Result& result) {
  StreamedProduct(launcher, few, most_rows, weights, result).Launch();
}

}  // namespace kiln::cuda
