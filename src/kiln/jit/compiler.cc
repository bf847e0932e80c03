#include "kiln/jit/compiler.h"

#include <utility>
#include <variant>

#include "kiln/codegen/event/schedule_events.h"
#include "kiln/codegen/pipeline.h"
#include "kiln/jit/compile_kernels.h"
#include "kiln/jit/cost.h"

namespace kiln {
namespace {

ScheduledProgram ScheduleProgram(const Program& program, const Target& target) {
  return std::visit([&](const auto& source) { return Schedule(source, target); }, program);
}

}  // namespace

std::string Compile(const Program& program, const Target& target) {
  ScheduledProgram scheduled = ScheduleProgram(program, target);
  const std::optional<Cost> cost = EstimateCost(program, scheduled);
  return SerializeArtifact(CompileScheduled(std::move(scheduled), target), cost);
}

std::string ExplainPasses(const Program& program, const Target& target) {
  const Graph* graph = std::get_if<Graph>(&program);
  return graph != nullptr ? TracePasses(*graph, target) : "";
}

std::vector<ExplainedKernel> ExplainKernels(const Program& program, const Target& target,
                                            const ExplainOptions& options) {
  ScheduledProgram scheduled = ScheduleProgram(program, target);
  std::vector<std::string> code(scheduled.kernels.size());
  if (options.code) code = EmitKernels(scheduled, target);
  std::vector<ExplainedKernel> explained;
  explained.reserve(scheduled.kernels.size());
  for (size_t i = 0; i < scheduled.kernels.size(); ++i) {
    explained.push_back({.summary = std::move(scheduled.summaries[i]),
                         .ir = options.ir ? ir::ToString(scheduled.kernels[i]) : "",
                         .code = std::move(code[i])});
  }
  return explained;
}

}  // namespace kiln
