// Chained products on a panel of rows.

#include <algorithm>

#include "kiln/base/format.h"
#include "kiln/codegen/product/host/query_panel.h"
#include "kiln/codegen/product/mask_finder.h"

namespace kiln {
namespace {

using ir::Value;

// A second product's terms, with lanes along the rows, and its memory.
struct Second {
  TermId weight;
  TermId unmasked;
  TermId values;
  ir::MemoryId weights;
  ir::MemoryId sums;
  ResultWriter writer;
};

void Weigh(QueryPanel& panel, const ScoreMask& mask, std::span<const Second> seconds,
           QueryPanel::Vector& vector, Span block) {
  KernelBuilder& b = panel.builder();
  const auto store = [&](TermId Second::* term) {
    panel.ForEachKey(vector, block, [&](Scope& at, Value place) {
      for (const Second& second : seconds)
        b.Store(second.weights, place, panel.Evaluate(at, second.*term));
    });
  };
  b.If(
      mask.IsWhole(vector.scope, vector.queries, block), [&] { store(&Second::unmasked); },
      [&] { store(&Second::weight); });
}

}  // namespace

bool HostTakes(const Terms& /*terms*/, const Chain& chain) {
  return !IsBelow(chain.firsts[0].m, QueryPanel::kFewestQueries);
}

void ScheduleOnHost(Launcher& launcher, const Chain& chain) {
  std::vector<Product> firsts = chain.firsts;
  for (Product& first : firsts)
    first.b = QueryPanel::Readable(launcher, first, first.b, {kKSlot, first.k}, kKSlot);
  std::vector<TermId> weights(chain.seconds.size());
  std::ranges::transform(chain.seconds, weights.begin(), &Chain::Second::weight);
  QueryPanel panel(launcher, firsts, chain.width, weights);
  const ScoreMask mask(launcher, chain, panel.tile());
  // Values that are also a first product's keys share their copy.
  Rewriter as_values(launcher.terms,
                     {.axes = {{kKSlot, launcher.terms.Axis(kWidthSlot, chain.width)}}});
  const auto readable = [&](TermId values) {
    for (size_t i = 0; i < firsts.size(); ++i) {
      if (firsts[i].k == chain.width && as_values(chain.firsts[i].b) == values)
        values = as_values(firsts[i].b);
    }
    return QueryPanel::Readable(launcher, firsts[0], values, {kWidthSlot, chain.width}, kNSlot);
  };
  std::vector<Second> seconds;
  for (const auto& [weight, values, epilogue] : chain.seconds) {
    // A key's products are all loaded before its weights take their place.
    const size_t number = seconds.size();
    seconds.push_back(
        {panel.WithLanes(weight), panel.WithLanes(Assuming(launcher.terms, mask.live(), weight)),
         readable(values), number < firsts.size() ? panel.products(number) : panel.NewBlock(),
         panel.NewSums(), panel.WriterFor(epilogue)});
  }
  panel.ForEachPanel([&](Scope& scope, Value number) {
    for (const Second& second : seconds) panel.Clear(second.sums);
    panel.ForEachBlock(scope, number, mask, [&](const Scope& inner, Span block) {
      panel.ForEachVector(inner, number, [&](QueryPanel::Vector& vector) {
        Weigh(panel, mask, seconds, vector, block);
      });
      for (const Second& second : seconds)
        panel.AddValues(inner, block, second.weights, second.values, second.sums);
    });
    for (const Second& second : seconds) panel.Write(second.writer, scope, number, second.sums);
  });
  panel.Launch(seconds[0].writer,
               Format("chained products, {} then {}", firsts.size(), seconds.size()));
}

}  // namespace kiln
