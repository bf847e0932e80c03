#include "kiln/codegen/pipeline.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/cuda/resources.h"
#include "kiln/codegen/fusion/fuse.h"
#include "kiln/codegen/generate/aliases.h"
#include "kiln/codegen/kernel_names.h"
#include "kiln/codegen/lower/graph_lowering.h"
#include "kiln/codegen/print.h"
#include "kiln/codegen/rewrite/passes.h"
#include "kiln/codegen/schedule_kernel.h"
#include "kiln/codegen/verify.h"
#include "kiln/graph/substitute.h"

namespace kiln {
namespace {

constexpr int kMostFolds = 32;

void ScheduleSections(Terms& terms, PlanBuilder& plan, const std::vector<FusedSection>& sections,
                      const std::vector<Section>& unfused, const Steering& steering) {
  Launcher launcher(terms, plan, steering);
  for (const FusedSection& section : sections) {
    for (const FusedKernel& kernel : section.kernels) launcher.NoteReads(kernel);
  }
  for (const FusedSection& section : sections) {
    const auto add_kernels = [&] {
      for (const FusedKernel& kernel : section.kernels) ScheduleKernel(launcher, kernel);
      launcher.Flush();
    };
    if (section.repeats) {
      plan.Repeat(*section.repeats, add_kernels, unfused[&section - sections.data()].limit);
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

// Hands the definitions to the plan, so that later passes see only symbols.
Graph PlanDefinitions(const Graph& graph, PlanBuilder& plan) {
  Shape planned;
  for (SymbolId id = 0; id < graph.symbols.size(); ++id) planned.push_back(Extent::Symbol(id));
  const auto lookup = [&](SymbolId id) { return planned[id]; };
  for (const auto& [symbol, definition] : graph.definitions) {
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      planned[symbol] = plan.FloorDiv(quotient->dividend.Substitute(lookup),
                                      quotient->divisor.Substitute(lookup));
    } else {
      plan.BindToScalar(symbol, std::get<ScalarExtent>(definition).slot);
    }
  }
  return SubstituteSymbols(graph, planned);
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

ScheduledProgram RunPasses(const Graph& canonical, const Target& target, int most_folds,
                           const Steering& steering, Trace* trace) {
  Terms terms;
  PlanBuilder plan(target, BoundSymbolCount(canonical));
  const Graph graph = PlanDefinitions(canonical, plan);
  plan.AddDemands(graph.demands);

  LoweredProgram lowered{terms, plan};
  const auto run = [&](std::string_view name, const auto& pass) {
    pass(lowered);
    if (trace != nullptr) trace->After(name, lowered);
  };
  run("lower", [&](LoweredProgram& it) { it.sections = GraphLowering(graph, terms, plan).Run(); });
  run("remove unused stages", RemoveUnusedStages);
  run("use online softmax", UseOnlineSoftmax);
  run("use running variance", UseRunningVariance);
  run("reverse flipped scans", ReverseFlippedScans);
  run("scan affine recurrences", ScanAffineRecurrences);
  run("size arg folds", SizeArgFolds);
  run("transpose stray inputs", TransposeStrayInputs);
  run("fold in two steps", FoldInTwoSteps);
  run("merge short copies", MergeShortCopies);
  run("remove unused stages", RemoveUnusedStages);

  const std::vector<FusedSection> kernels = Fuse(terms, plan, lowered.sections, most_folds);
  if (trace != nullptr) trace->After("fuse", terms, plan, kernels);
  AllowAliases(terms, plan, kernels);
  ScheduleSections(terms, plan, kernels, lowered.sections, steering);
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
