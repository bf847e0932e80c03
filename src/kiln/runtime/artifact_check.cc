#include <algorithm>
#include <bit>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/kiln.h"

namespace kiln {
namespace {

void Expect(bool holds, std::string_view what) {
  if (!holds) Invalid("the artifact is damaged: {} is out of range", what);
}

class PlanChecker {
 public:
  PlanChecker(const Plan& plan, size_t kernel_count) : plan_(plan), kernel_count_(kernel_count) {}

  void Check() const {
    CheckFormulas();
    for (const Requirement& requirement : plan_.requirements) CheckSlot(requirement.value);
    for (const TensorSpec& input : plan_.inputs) CheckTensor(input);
    Expect(!plan_.outputs.empty(), "the number of outputs");
    for (const TensorSpec& output : plan_.outputs) {
      CheckTensor(output);
      Expect(output.strides.empty(), "an output's stride");
    }
    CheckSymbolsAreBound();
    for (const auto& [slot, dtype] : plan_.scalars) {
      CheckDType(dtype);
      Expect(slot < plan_.scalar_count && !IsNarrow(dtype) && !IsComplex(dtype), "a scalar");
    }
    CheckSlot(plan_.scratch_bytes);
    CheckSteps();
    for (const auto& [output, input] : plan_.aliases) {
      Expect(output < plan_.outputs.size() && input < plan_.inputs.size(), "an alias");
    }
  }

 private:
  static void CheckDType(DType dtype) {
    Expect(static_cast<int>(dtype) < kTensorDTypeCount, "a dtype");
  }

  void CheckSlot(Slot slot) const {
    Expect(slot < plan_.symbol_count + plan_.formulas.size(), "a slot");
  }

  void CheckFormulas() const {
    int64_t slot = plan_.symbol_count;
    for (const auto& [op, a, b] : plan_.formulas) {
      Expect(op <= Formula::Op::kShiftLeft, "a formula's op");
      if (op != Formula::Op::kConstant) {
        Expect(a >= 0 && a < slot && b >= 0 && b < slot, "a formula's operand");
      }
      ++slot;
    }
  }

  void CheckTensor(const TensorSpec& tensor) const {
    CheckDType(tensor.dtype);
    Expect(tensor.shape.size() <= KILN_MAX_RANK, "a rank");
    Expect(tensor.strides.empty() || tensor.strides.size() == tensor.shape.size(), "a stride");
    Expect(std::has_single_bit(tensor.alignment) && tensor.alignment <= kScratchAlignment,
           "an alignment");
    for (const Slot slot : tensor.shape) CheckSlot(slot);
    for (const Slot slot : tensor.strides) CheckSlot(slot);
  }

  void CheckSymbolsAreBound() const {
    Expect(plan_.symbol_count <= (plan_.inputs.size() * KILN_MAX_RANK) + plan_.bindings.size(),
           "the number of symbols");
    std::vector<bool> bound(plan_.symbol_count);
    for (const TensorSpec& input : plan_.inputs) {
      for (const Slot slot : input.shape) {
        if (slot < bound.size()) bound[slot] = true;
      }
    }
    for (const auto& [kind, symbol, index, axis, unit] : plan_.bindings) {
      const bool is_scalar = kind == SymbolBinding::Kind::kScalar && index < plan_.scalar_count;
      const bool is_stride = kind == SymbolBinding::Kind::kStride && index < plan_.inputs.size() &&
                             axis < plan_.inputs[index].shape.size() && unit > 0;
      Expect(symbol < bound.size() && (is_scalar || is_stride), "a symbol's binding");
      bound[symbol] = true;
    }
    Expect(std::ranges::count(bound, false) == 0, "the number of symbols");
  }

  void CheckSteps() const {
    size_t repeat_end = 0;
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      const Step& step = plan_.steps[i];
      Expect(step.kind <= Step::Kind::kRepeat, "a step's kind");
      for (const Slot slot : {step.count, step.work, step.thread_scratch}) CheckSlot(slot);
      for (const Argument& argument : step.arguments) CheckArgument(argument);
      for (const TensorMap& map : step.tensor_maps) CheckTensorMap(map, step);
      if (step.kind == Step::Kind::kLaunch) Expect(step.kernel < kernel_count_, "a kernel");
      if (step.kind == Step::Kind::kZero) Expect(!step.arguments.empty(), "a step's buffer");
      if (step.kind == Step::Kind::kRepeat) {
        Expect(i >= repeat_end && step.body_steps < plan_.steps.size() - i, "a repeat");
        Expect(step.arguments.empty() || step.arguments[0].kind == Argument::Kind::kScratch,
               "a repeat's limit");
        repeat_end = i + 1 + step.body_steps;
      }
    }
  }

  void CheckTensorMap(const TensorMap& map, const Step& step) const {
    Expect(map.argument < step.arguments.size(), "a tensor map's buffer");
    Expect(map.element_bytes == 1 || map.element_bytes == 2, "a tensor map's element");
    Expect(map.shape.size() <= TensorMap::kMostAxes && map.strides.size() + 1 == map.shape.size(),
           "a tensor map's rank");
    for (const Slot slot : map.shape) CheckSlot(slot);
    for (const Slot slot : map.strides) CheckSlot(slot);
  }

  void CheckArgument(const Argument& argument) const {
    using enum Argument::Kind;
    const auto [kind, index] = argument;
    Expect(kind <= kExit, "an argument's kind");
    if (kind == kInput) Expect(index < plan_.inputs.size(), "an input");
    if (kind == kOutput) Expect(index < plan_.outputs.size(), "an output");
    if (kind == kScalar) Expect(index < plan_.scalars.size(), "a scalar");
    if (kind == kScratch || kind == kSlot) CheckSlot(index);
  }

  const Plan& plan_;
  size_t kernel_count_;
};

}  // namespace

void CheckArtifact(const Artifact& artifact) {
  const HostImage& host = artifact.host;
  for (const uint32_t entry : host.entries) Expect(entry < host.bytes.size(), "an entry point");
  for (const HostImage::Import& import : host.imports) {
    Expect(import.offset + sizeof(void*) <= host.bytes.size(), "an import");
  }
  for (const CudaKernel& kernel : artifact.cuda_kernels) {
    Expect(kernel.module < artifact.cuda_modules.size(), "a module");
  }
  const size_t kernel_count =
      artifact.target.is_cuda() ? artifact.cuda_kernels.size() : host.entries.size();
  PlanChecker(artifact.plan, kernel_count).Check();
}

}  // namespace kiln
