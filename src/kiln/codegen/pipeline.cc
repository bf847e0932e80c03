#include "kiln/codegen/pipeline.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/cuda/resources.h"
#include "kiln/codegen/fusion/epilogue_sums.h"
#include "kiln/codegen/fusion/fuse.h"
#include "kiln/codegen/generate/aliases.h"
#include "kiln/codegen/kernel_names.h"
#include "kiln/codegen/lower/graph_lowering.h"
#include "kiln/codegen/print.h"
#include "kiln/codegen/rewrite/passes.h"
#include "kiln/codegen/schedule_kernel.h"
#include "kiln/codegen/verify.h"
#include "kiln/graph/hints.h"
#include "kiln/graph/substitute.h"

namespace kiln {
namespace {

constexpr int kMostFolds = 32;

void ScheduleSections(Launcher& launcher, const std::vector<FusedSection>& sections,
                      const std::vector<Section>& unfused) {
  for (const FusedSection& section : sections) {
    for (const FusedKernel& kernel : section.kernels) launcher.NoteReads(kernel);
  }
  for (const FusedSection& section : sections) {
    const auto add_kernels = [&] {
      for (const FusedKernel& kernel : section.kernels) ScheduleKernel(launcher, kernel);
      launcher.Flush();
    };
    if (section.repeats) {
      launcher.plan.Repeat(*section.repeats, add_kernels,
                           unfused[&section - sections.data()].limit);
    } else {
      add_kernels();
    }
  }
}

// The symbols that a launch binds. In a canonical graph the quotients follow them.
size_t BoundSymbolCount(const Graph& graph) {
  const auto is_quotient = [](const auto& entry) {
    return std::holds_alternative<Quotient>(entry.second);
  };
  return graph.symbols.size() - std::ranges::count_if(graph.definitions, is_quotient);
}

// Hands the quotients to the plan, so that later passes see only symbols. `bound` replaces the
// symbols that a launch binds.
Graph Planned(const Graph& graph, PlanBuilder& plan, const std::map<SymbolId, Extent>& bound = {}) {
  Shape planned;
  for (SymbolId id = 0; id < graph.symbols.size(); ++id) {
    planned.push_back(bound.contains(id) ? bound.at(id) : Extent::Symbol(id));
  }
  const auto lookup = [&](SymbolId id) { return planned[id]; };
  for (const auto& [symbol, definition] : graph.definitions) {
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      planned[symbol] = plan.FloorDiv(quotient->dividend.Substitute(lookup),
                                      quotient->divisor.Substitute(lookup));
    }
  }
  return SubstituteSymbols(graph, planned);
}

void DeclareInterface(const Graph& graph, PlanBuilder& plan) {
  for (const auto& [symbol, definition] : graph.definitions) {
    if (const auto* scalar = std::get_if<ScalarExtent>(&definition)) {
      plan.BindToScalar(symbol, scalar->slot);
    }
  }
  plan.AddDemands(graph.demands);
  for (const Input& input : graph.inputs) plan.DeclareInput(input.type, input.strides);
  for (const ValueId output : graph.outputs) plan.DeclareOutput(graph.TypeOf(output));
}

// The graph for launches near its hints, and when that is. Nothing if no launch can be.
std::optional<std::pair<Graph, Extent>> AtUsualSizes(const Graph& canonical, PlanBuilder& plan) {
  if (canonical.hints.empty()) return std::nullopt;
  std::map<SymbolId, Extent> known;
  Extent holds = 1;
  const auto require = [&](const Extent& a, const Extent& b) {
    holds = plan.Min(holds, plan.LessEqual(a, b));
  };
  for (const auto& [id, usual] : UsualSizesOf(canonical)) {
    const Extent symbol = Extent::Symbol(id);
    known[id] =
        usual.is_exact ? usual.typical : plan.FloorDiv(symbol, usual.multiple) * usual.multiple;
    require(usual.is_exact ? usual.typical : usual.typical / 4 + 1, symbol);
    require(symbol, usual.typical * 2);
    require(symbol, known[id]);
  }
  try {
    return std::pair(Planned(canonical, plan, known), holds);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalid) throw;
    return std::nullopt;  // The hints break a bound of the graph's.
  }
}

// Where a kernel divides positions, or sweeps rows of any length, each element pays for wide
// indices.
bool GainsFromNarrowIndices(const Terms& terms, const std::vector<FusedSection>& sections) {
  const auto gains = [&](const FusedKernel& kernel) {
    return !terms.Find(kernel.Roots(), TermKind::kQuotient).empty() ||
           std::ranges::any_of(kernel.sweeps, [](auto& x) { return !x.length.IsConstant(); });
  };
  return std::ranges::any_of(sections, [&](const FusedSection& section) {
    return std::ranges::any_of(section.kernels, gains);
  });
}

// Verifies and prints what each pass leaves. A compile has none, and so pays for neither.
class Trace {
 public:
  template <typename... Parts>
  void After(std::string_view pass, const Parts&... program) {
    std::string listing = ToString(program...);
    if (listing == last_listing_) {
      text_ += Format("\nafter {}: no change\n", pass);
      return;
    }
    try {
      Verify(program...);
    } catch (const Error& error) {
      Fail(error.code(), "after {}, {}", pass, error.what());
    }
    text_ += Format("\nafter {}\n", pass);
    std::istringstream lines(listing);
    for (std::string line; std::getline(lines, line);) text_ += Format("  {}\n", line);
    last_listing_ = std::move(listing);
  }

  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::string last_listing_;
};

// In the order in which a launch tries them. A graph of fixed sizes needs only kNarrow.
enum class Variant : uint8_t { kHinted, kNarrow, kWide };

void AddSteps(const Graph& graph, PlanBuilder& plan, Variant variant, int most_folds,
              const Steering& steering, Trace* trace) {
  Terms terms;
  LoweredProgram lowered{terms, plan};
  const auto run = [&](std::string_view name, const auto& pass) {
    pass(lowered);
    if (trace != nullptr) trace->After(name, lowered);
  };
  GraphLowering lowering(graph, terms, plan);
  run("lower", [&](LoweredProgram& it) { it.sections = lowering.Run(); });
  run("remove unused stages", RemoveUnusedStages);
  run("fuse attention", FuseAttention);
  run("fold within steps",
      [&](LoweredProgram& it) { FoldWithinSteps(it, lowering.facts.contracts); });
  run("turn products", TurnProducts);
  run("pair products", PairProducts);
  run("fill epilogues", FillEpilogues);
  run("round stored products", RoundStoredProducts);
  run("use online softmax", UseOnlineSoftmax);
  run("use running variance", UseRunningVariance);
  run("reverse flipped scans", ReverseFlippedScans);
  run("scan affine recurrences", ScanAffineRecurrences);
  run("size arg folds", SizeArgFolds);
  run("transpose stray inputs", TransposeStrayInputs);
  run("fold in two steps", FoldInTwoSteps);
  run("merge short copies", MergeShortCopies);
  run("remove unused stages", RemoveUnusedStages);

  std::vector<FusedSection> kernels = Fuse(terms, plan, lowered.sections, most_folds);
  if (trace != nullptr) trace->After("fuse", terms, plan, kernels);
  SumInEpilogues(terms, plan, kernels);
  AllowAliases(terms, plan, kernels);
  if (variant == Variant::kHinted ||
      (variant == Variant::kNarrow && GainsFromNarrowIndices(terms, kernels))) {
    plan.PreferNarrowIndices();
  }
  Launcher launcher(terms, plan, steering);
  launcher.expects_large = variant == Variant::kWide;
  ScheduleSections(launcher, kernels, lowered.sections);
}

ScheduledProgram RunPasses(const Graph& canonical, const Target& target, int most_folds,
                           const Steering& steering, Trace* trace) {
  PlanBuilder plan(target, BoundSymbolCount(canonical));
  const Graph graph = Planned(canonical, plan);
  DeclareInterface(graph, plan);

  Extent is_left = 1;  // In the launches that no variant has taken yet.
  const auto add = [&](Variant variant, const Graph& own, const Extent& holds, const char* when) {
    if (is_left == 0) return;
    const Hints hints = variant == Variant::kHinted ? graph.hints : Hints();
    plan.When(is_left, "", [&] {
      is_left *= 1 - plan.AddVariant(when, hints, [&] {
        plan.Assume(holds);
        AddSteps(own, plan, variant, most_folds, steering,
                 variant == Variant::kNarrow ? trace : nullptr);
      });
    });
  };
  if (const auto usual = AtUsualSizes(canonical, plan)) {
    add(Variant::kHinted, usual->first, usual->second, "sizes are near the hints");
  }
  add(Variant::kNarrow, graph, 1, "");
  add(Variant::kWide, graph, 1, "an index needs 64 bits");
  ScheduledProgram program = plan.Finish();
  NameKernels(graph, program.summaries);
  return program;
}

bool Fits(const ScheduledProgram& program, const Target& target) {
  return !target.is_cuda() || std::ranges::none_of(program.kernels, [&](const ir::Kernel& kernel) {
    return cuda::ExceededLimit(kernel, target).has_value();
  });
}

// On a GPU each fold or scan takes shared memory, and how much is known only once its kernel is
// written. In the rare graph that asks for too much, fewer of them share a kernel.
ScheduledProgram RunPassesToFit(const Graph& graph, const Target& target, const Steering& steering,
                                Trace* trace) {
  for (int most_folds = kMostFolds;; most_folds /= 2) {
    if (trace != nullptr) *trace = {};
    ScheduledProgram program = RunPasses(graph, target, most_folds, steering, trace);
    if (most_folds == 1 || Fits(program, target)) return program;
  }
}

}  // namespace

ScheduledProgram Schedule(const Graph& graph, const Target& target, const Steering& steering) {
  return RunPassesToFit(graph, target, steering, nullptr);
}

std::string TracePasses(const Graph& graph, const Target& target) {
  Trace trace;
  RunPassesToFit(graph, target, {}, &trace);
  return trace.text();
}

}  // namespace kiln
