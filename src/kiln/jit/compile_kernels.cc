#include "kiln/jit/compile_kernels.h"

#include <malloc.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/base/rounding.h"
#include "kiln/codegen/cuda/emit_cuda.h"
#include "kiln/codegen/host/emit_llvm.h"
#include "kiln/codegen/ir/builder.h"
#include "kiln/jit/host_image.h"
#include "kiln/jit/host_object.h"
#include "kiln/jit/parallel.h"
#include "kiln/jit/toolchain/nvrtc.h"

namespace kiln {
namespace {

// A call to NVRTC costs as much as a small kernel, so many kernels share modules. The split never
// depends on the machine, or the bytes would.
constexpr size_t kUnsharedModules = 8;
constexpr size_t kMaxKernelsPerModule = 32;

constexpr int kKeptHeapBytes = 32 << 20;

// Starting with the largest jobs keeps the threads busy to the end.
std::vector<size_t> LargestFirst(const std::vector<ir::Kernel>& kernels) {
  std::vector<size_t> order(kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return kernels[i].code.size(); });
  return order;
}

HostImage CompileForHost(const std::vector<ir::Kernel>& kernels, const Target& target) {
  const std::vector<size_t> order = LargestFirst(kernels);
  std::vector<HostImage> images(kernels.size());
  RunSideBySide(kernels.size(), [&](size_t turn) {
    images[order[turn]] = LinkHostImage(CompileHostObject(kernels[order[turn]], target));
  });
  return JoinHostImages(images, target);
}

// For each kernel, the arguments that some launch may point at the same memory as another.
std::vector<std::vector<bool>> OverlappingArguments(const ScheduledProgram& program) {
  std::vector<std::vector<bool>> overlapping;
  overlapping.reserve(program.kernels.size());
  for (const ir::Kernel& kernel : program.kernels) overlapping.emplace_back(kernel.argument_count);
  std::vector<std::vector<uint32_t>> aliased_inputs(program.plan.outputs.size());
  for (const auto [output, input] : program.plan.aliases) aliased_inputs[output].push_back(input);

  for (const Step& step : program.plan.steps) {
    if (step.kind != Step::Kind::kLaunch) continue;
    std::multimap<Argument, size_t> positions;
    const size_t count = program.kernels[step.kernel].argument_count;
    for (size_t i = 0; i < step.arguments.size(); ++i)
      positions.emplace(step.arguments[i], i % count);
    for (const auto& [argument, position] : positions) {
      if (positions.count(argument) > 1) overlapping[step.kernel][position] = true;
      if (argument.kind != Argument::Kind::kOutput) continue;
      for (const uint32_t input : aliased_inputs[argument.index]) {
        const auto found = positions.find({Argument::Kind::kInput, input});
        if (found == positions.end()) continue;
        overlapping[step.kernel][position] = true;
        overlapping[step.kernel][found->second] = true;
      }
    }
  }
  return overlapping;
}

std::vector<cuda::Source> EmitForCuda(const ScheduledProgram& program, const Target& target) {
  const std::vector<std::vector<bool>> overlapping = OverlappingArguments(program);
  std::vector<cuda::Source> sources;
  sources.reserve(program.kernels.size());
  for (size_t i = 0; i < program.kernels.size(); ++i) {
    const std::string name = i < program.summaries.size() ? program.summaries[i].name : "kernel";
    sources.push_back(
        cuda::Emit(program.kernels[i], target, Format("kiln_{}_{}", name, i), overlapping[i]));
  }
  return sources;
}

void CompileForCuda(const ScheduledProgram& program, Artifact& artifact) {
  std::vector<cuda::Source> sources = EmitForCuda(program, artifact.target);
  const size_t count = sources.size();
  const size_t module_count =
      std::max(std::min(count, kUnsharedModules), CeilDiv(count, kMaxKernelsPerModule));
  std::vector<std::vector<cuda::Source>> modules(module_count);
  artifact.cuda_kernels.resize(count);
  size_t turn = 0;
  for (const size_t i : LargestFirst(program.kernels)) {
    const auto module = static_cast<uint32_t>(turn++ % module_count);
    artifact.cuda_kernels[i] = {.module = module,
                                .name = sources[i].name,
                                .threads = static_cast<uint32_t>(program.kernels[i].block.threads),
                                .shared_bytes = sources[i].shared_bytes};
    modules[module].push_back(std::move(sources[i]));
  }

  artifact.cuda_modules.resize(module_count);
  RunSideBySide(module_count, [&](size_t i) {
    artifact.cuda_modules[i] = CompileWithNvrtc(cuda::ModuleText(modules[i]),
                                                cuda::Architecture(modules[i], artifact.target));
  });
}

ir::Kernel ExampleKernel(const Target& target) {
  ir::Builder builder(target);
  const ir::MemoryId memory = builder.Declare({.argument = 0});
  const int lanes = target.vector_bytes() / SizeOf(kF32);
  builder.For(0, builder.Argument(1, kI64), lanes, [&](ir::Value i) {
    const ir::Value x = builder.Load(memory, i, lanes);
    builder.Store(memory, i, ir::MulAdd(x, x, 0.5));
  });
  return builder.Finish(2, {.threads = 32});
}

}  // namespace

Artifact CompileScheduled(ScheduledProgram program, const Target& target) {
  Artifact artifact{.target = target};
  if (target.is_cuda()) {
    CompileForCuda(program, artifact);
  } else {
    artifact.host = CompileForHost(program.kernels, target);
  }
  artifact.plan = std::move(program.plan);
  return artifact;
}

std::vector<std::string> EmitKernels(const ScheduledProgram& program, const Target& target) {
  std::vector<std::string> texts;
  if (target.is_cuda()) {
    for (const cuda::Source& source : EmitForCuda(program, target)) {
      texts.push_back(cuda::ModuleText({&source, 1}));
    }
  } else {
    for (const ir::Kernel& kernel : program.kernels)
      texts.push_back(host::EmitText(kernel, target));
  }
  return texts;
}

void WarmUp(const Target& target) {
  // NVRTC would otherwise spend a quarter of its time faulting in the pages that it last freed.
  mallopt(M_TRIM_THRESHOLD, kKeptHeapBytes);
  mallopt(M_MMAP_THRESHOLD, kKeptHeapBytes / 2);
  CompileScheduled({.kernels = {ExampleKernel(target)}}, target);
}

}  // namespace kiln
