// Attention on a panel of queries, with a running softmax.

#include <array>
#include <limits>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/math/functions.h"
#include "kiln/codegen/product/host/query_panel.h"

namespace kiln {
namespace {

using ir::Value;

class HostAttention {
 public:
  HostAttention(Launcher& launcher, const Attention& attention, std::optional<int> vectors)
      : attention_(attention),
        dtype_(attention.scores.dtype),
        panel_(launcher, {&attention.scores, 1}, attention.width,
               std::array{attention.score, attention.weight}, vectors),
        b_(panel_.builder()),
        lanes_(panel_.lanes()),
        mask_(launcher, attention, panel_.tile()),
        score_(panel_.WithLanes(attention.score)),
        unmasked_(panel_.WithLanes(mask_.unmasked())),
        weight_(panel_.WithLanes(attention.weight)),
        scores_(panel_.products(0)),
        sums_(panel_.NewSums()),
        highest_(b_.Local(dtype_, panel_.queries())),
        total_(b_.Local(dtype_, panel_.queries())),
        decay_(b_.Local(dtype_, panel_.queries())),
        statistics_(attention.statistics) {
    const Index query = Chunked(launcher.terms, launcher.plan, attention.scores.m, lanes_);
    Rewriter to_lanes(launcher.terms, {.axes = {{kMSlot, query}}});
    for (Statistic& each : statistics_) each.store.offset = to_lanes(each.store.offset);
  }

  // The launch does nothing unless `runs` is 1.
  void Schedule(const Extent& runs) {
    const ResultWriter writer = panel_.WriterFor(attention_.epilogue);
    panel_.ForEachPanel([&](Scope& scope, Value panel) {
      b_.For(b_.Int(0), panel_.queries(), lanes_, [&](Value at) {
        b_.Store(highest_, at, Lowest());
        b_.Store(total_, at, Filled(0));
      });
      panel_.Clear(sums_);
      panel_.ForEachBlock(scope, panel, mask_, [&](const Scope& inner, Span block) {
        panel_.ForEachVector(inner, panel,
                             [&](QueryPanel::Vector& vector) { Exponentiate(vector, block); });
        panel_.AddValues(inner, block, scores_, attention_.values, sums_, decay_);
      });
      panel_.ForEachVector(scope, panel, [&](QueryPanel::Vector& vector) {
        b_.If(vector.queries.begin < b_.Int(attention_.scores.m), [&] {
          WriteStatistics(vector.scope, statistics_, attention_.scores.n,
                          b_.Load(highest_, vector.column, lanes_),
                          b_.Load(total_, vector.column, lanes_));
        });
      });
      // With no keys at all the result is 0. With none that is live, it is NaN.
      panel_.Write(writer, scope, panel, sums_, [&](Value column) {
        return 1.0 / Select(b_.Int(attention_.scores.n) > 0, b_.Load(total_, column, lanes_), 1.0);
      });
    });
    panel_.Launch(writer, "attention", runs);
  }

 private:
  Value Filled(double value) { return b_.Constant({dtype_, lanes_}, value); }

  // Not -inf, which would make NaN of the scores that are masked so far.
  Value Lowest() {
    return Filled(dtype_ == kF32 ? std::numeric_limits<float>::lowest()
                                 : std::numeric_limits<double>::lowest());
  }

  // Makes weights of one vector of queries' products, and updates their running softmax.
  void Exponentiate(QueryPanel::Vector& vector, Span block) {
    const Value column = vector.column;
    const Value before = b_.Load(highest_, column, lanes_);
    const ir::Variable running = b_.Var(before);
    const auto store_scores = [&](TermId term) {
      panel_.ForEachKey(vector, block, [&](Scope& at, Value place) {
        const Value score = panel_.Evaluate(at, term);
        b_.Store(scores_, place, score);
        // Max is quicker, and passes over a NaN, which reaches the total anyway.
        running.Set(statistics_.empty() ? Max(score, running.Get())
                                        : FoldCombine(FoldKind::kMax, running.Get(), score));
      });
    };
    b_.If(
        unmasked_ == score_ ? Value() : mask_.IsWhole(vector.scope, vector.queries, block),
        [&] { store_scores(unmasked_); }, [&] { store_scores(score_); });
    const Value highest = running.Get();
    const ir::Variable total = b_.Var(Filled(0));
    panel_.ForEachKey(vector, block, [&](Scope& at, Value place) {
      const Value each = ir::ExpOfNonPositive(b_.Load(scores_, place, lanes_) - highest);
      total.Set(total.Get() + each);
      at.DefineResult(attention_.scores.epilogue.result, each);
      b_.Store(scores_, place,
               Convert(Convert(Splat(at(weight_), lanes_), attention_.weight_type), dtype_));
    });
    const Value decay = ir::ExpOfNonPositive(before - highest);
    b_.Store(highest_, column, highest);
    b_.Store(total_, column, MulAdd(b_.Load(total_, column, lanes_), decay, total.Get()));
    b_.Store(decay_, column, decay);
  }

  const Attention& attention_;
  const DType dtype_;
  QueryPanel panel_;
  KernelBuilder& b_;
  const int lanes_;
  const ScoreMask mask_;
  const TermId score_;
  const TermId unmasked_;
  const TermId weight_;
  const ir::MemoryId scores_;
  const ir::MemoryId sums_;
  const ir::MemoryId highest_;
  const ir::MemoryId total_;
  const ir::MemoryId decay_;  // What the latest block's highest score does to earlier weights.
  std::vector<Statistic> statistics_;
};

}  // namespace

bool HostTakes(const Terms& /*terms*/, const Attention& attention) {
  return !IsBelow(attention.scores.m, QueryPanel::kFewestQueries);
}

void ScheduleOnHost(Launcher& launcher, const Attention& original) {
  Attention attention = original;
  Product& scores = attention.scores;
  scores.b = QueryPanel::Readable(launcher, scores, scores.b, {kKSlot, scores.k}, kKSlot);
  attention.values = QueryPanel::Readable(launcher, scores, attention.values,
                                          {kWidthSlot, attention.width}, kNSlot);
  // Symbolic queries may well be few, as in decoding.
  Extent has_few = 0;
  if (!scores.m.IsConstant()) {
    has_few =
        launcher.plan.LessEqual(scores.m, LanesFor(launcher.plan.target(), scores.dtype, scores.m));
  }
  if (has_few != 0) HostAttention(launcher, attention, 1).Schedule(has_few);
  HostAttention(launcher, attention, std::nullopt).Schedule(1 - has_few);
}

}  // namespace kiln
