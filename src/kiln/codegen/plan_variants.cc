// Variants of a plan: what each assumes of a launch, and what it knows of the usual sizes.

#include <algorithm>
#include <iterator>
#include <utility>

#include "kiln/codegen/plan_builder.h"
#include "kiln/graph/symbol_table.h"
#include "kiln/runtime/formulas.h"

namespace kiln {
namespace {

constexpr int64_t kLargestNarrow = int64_t{1} << 30;
constexpr int64_t kSaturated = int64_t{1} << 62;
constexpr int64_t kSomeSize = 64;

}  // namespace

void PlanBuilder::StartVariant(const Hints& hints) {
  variant_ = {};
  for (SymbolId symbol = 0; symbol < program_.plan.symbol_count; ++symbol) {
    variant_.is_hinted.push_back(hints.contains(symbol));
    variant_.example.push_back(hints.contains(symbol) ? hints.at(symbol) : kSomeSize);
  }
  for (const Formula& formula : program_.plan.formulas) ExtendExample(formula);
}

void PlanBuilder::ExtendExample(const Formula& formula) {
  std::vector<bool>& is_hinted = variant_.is_hinted;
  is_hinted.push_back(formula.op == Formula::Op::kConstant ||
                      (is_hinted[formula.a] && is_hinted[formula.b]));
  variant_.example.push_back(Evaluate(formula, variant_.example).value_or(kSaturated));
}

int64_t PlanBuilder::ExampleOf(const Extent& extent) const {
  if (extent.IsConstant()) return extent.constant();
  auto sum = static_cast<double>(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    auto product = static_cast<double>(coefficient);
    for (const SymbolId symbol : symbols) product *= static_cast<double>(variant_.example[symbol]);
    sum += product;
  }
  return static_cast<int64_t>(std::clamp<double>(sum, -kSaturated, kSaturated));
}

std::optional<int64_t> PlanBuilder::Usual(const Extent& extent) const {
  bool is_hinted = true;
  ForEachSymbol(extent, [&](SymbolId symbol) { is_hinted &= variant_.is_hinted[symbol]; });
  return is_hinted ? std::optional(ExampleOf(extent)) : std::nullopt;
}

Hints PlanBuilder::UsualSymbols() const {
  Hints sizes;
  for (SymbolId symbol = 0; symbol < variant_.example.size(); ++symbol) {
    if (variant_.is_hinted[symbol])
      sizes.emplace_hint(sizes.end(), symbol, variant_.example[symbol]);
  }
  return sizes;
}

void PlanBuilder::Assume(const Extent& holds) { variant_.holds = Min(variant_.holds, holds); }

bool PlanBuilder::IsNarrow(const Extent& magnitude) {
  if (magnitude.IsConstant()) return magnitude.constant() <= kLargestNarrow;
  // A bound far above every tensor's size is loose, and would fail launches that are small.
  constexpr int kLoosest = 16;
  if (!variant_.prefers_narrow || ExampleOf(magnitude) / kLoosest > variant_.largest_span ||
      Usual(magnitude).value_or(0) > kLargestNarrow / 2) {
    return false;
  }
  const auto covers = [](const Extent& a, const Extent& b) { return (a - b).IsNonNegative(); };
  std::vector<Extent>& narrow = variant_.narrow;
  if (std::ranges::none_of(narrow, [&](const Extent& known) { return covers(known, magnitude); })) {
    std::erase_if(narrow, [&](const Extent& known) { return covers(magnitude, known); });
    narrow.push_back(magnitude);
  }
  return true;
}

Extent PlanBuilder::AddVariant(const std::string& condition, const Hints& hints,
                               const std::function<void()>& body) {
  Plan& plan = program_.plan;
  const size_t first_step = plan.steps.size();
  const size_t first_buffer = buffers_.size();
  const size_t first_requirement = plan.requirements.size();
  const std::vector<Plan::Alias> earlier = std::exchange(plan.aliases, {});
  StartVariant(hints);
  When(1, condition, body);

  // An output may overwrite an input only if every variant allows it.
  if (std::exchange(has_variant_, true)) {
    std::erase_if(plan.aliases, [&](const Plan::Alias& alias) {
      return std::ranges::count(earlier, alias) == 0;
    });
  }
  Extent largest;
  for (const Extent& magnitude : variant_.narrow) largest = Max(largest, magnitude);
  Assume(LessEqual(largest, kLargestNarrow));
  const Extent holds = variant_.holds;
  if (holds == 1) return holds;
  const auto restrict = [&](Slot& slot) { slot = SlotOf(Extent::Symbol(slot) * holds); };
  for (size_t i = first_step; i < plan.steps.size(); ++i) restrict(plan.steps[i].count);
  for (size_t i = first_requirement; i < plan.requirements.size(); ++i) {
    restrict(plan.requirements[i].value);
  }
  for (size_t i = first_buffer; i < buffers_.size(); ++i) buffers_[i].is_used *= holds;
  return holds;
}

}  // namespace kiln
