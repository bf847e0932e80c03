#include "kiln/codegen/pipeline.h"

#include <algorithm>
#include <utility>

#include "kiln/codegen/cuda/resources.h"
#include "kiln/codegen/fusion/fuse.h"
#include "kiln/codegen/generate/aliases.h"
#include "kiln/codegen/generate/schedule_kernel.h"
#include "kiln/codegen/lower/graph_lowering.h"
#include "kiln/graph/substitute.h"

namespace kiln {
namespace {

constexpr int kMostFolds = 32;

void ScheduleSections(Terms& terms, PlanBuilder& plan, const std::vector<FusedSection>& sections) {
  Launcher launcher(terms, plan);
  for (const FusedSection& section : sections) {
    for (const FusedKernel& kernel : section.kernels) {
      for (const TermId load : terms.Find(kernel.Roots(), TermKind::kLoad)) {
        launcher.read_buffers.insert(terms[load].id);
      }
    }
  }
  for (const FusedSection& section : sections) {
    const auto add_kernels = [&] {
      for (const FusedKernel& kernel : section.kernels) ScheduleKernel(launcher, kernel);
      launcher.Flush();
    };
    if (section.repeats) {
      plan.Repeat(*section.repeats, add_kernels);
    } else {
      add_kernels();
    }
  }
}

// A kernel knows the nodes that it stores. The nodes inlined in them go to the first to use them.
void AddInlinedNodes(const Graph& graph, std::vector<KernelSummary>& summaries) {
  std::vector<bool> taken(graph.inputs.size() + graph.nodes.size());
  for (KernelSummary& summary : summaries) {
    std::vector<ValueId> pending = std::exchange(summary.nodes, {});
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      if (graph.IsInput(value) || taken[value]) continue;
      taken[value] = true;
      summary.nodes.push_back(value);
      std::ranges::copy(graph.NodeOf(value).operands, std::back_inserter(pending));
    }
    std::ranges::sort(summary.nodes);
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

ScheduledProgram ScheduleWith(const Graph& canonical, const Target& target, int most_folds) {
  Terms terms;
  PlanBuilder plan(target, BoundSymbolCount(canonical));
  const Graph graph = PlanDefinitions(canonical, plan);
  plan.AddDemands(graph.demands);
  const std::vector<Section> stages = GraphLowering(graph, terms, plan).Run();
  const std::vector<FusedSection> kernels = Fuse(terms, plan, stages, most_folds);
  AllowAliases(terms, plan, kernels);
  ScheduleSections(terms, plan, kernels);
  ScheduledProgram program = plan.Finish();
  AddInlinedNodes(graph, program.summaries);
  return program;
}

bool Fits(const ScheduledProgram& program, const Target& target) {
  return !target.is_cuda() || std::ranges::none_of(program.kernels, [&](const ir::Kernel& kernel) {
    return cuda::ExceededLimit(kernel, target).has_value();
  });
}

}  // namespace

// On a GPU each fold or scan takes shared memory, and how much is known only once its kernel is
// written. In the rare graph that asks for too much, fewer of them share a kernel.
ScheduledProgram Schedule(const Graph& graph, const Target& target) {
  for (int most_folds = kMostFolds;; most_folds /= 2) {
    ScheduledProgram program = ScheduleWith(graph, target, most_folds);
    if (most_folds == 1 || Fits(program, target)) return program;
  }
}

}  // namespace kiln
