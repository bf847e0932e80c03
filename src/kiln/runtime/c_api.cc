// The half of the C API that loads and launches.

#include <algorithm>
#include <string>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/c_boundary.h"
#include "kiln/runtime/kernel.h"

struct KilnKernel : kiln::Kernel {
  using Kernel::Kernel;
};

namespace kiln {
namespace {

using c::ListOf;

Number ToNumber(const KilnScalar& scalar) {
  if (scalar.code == kDLFloat) return scalar.value.f64;
  if (scalar.code == kDLInt) return scalar.value.i64;
  if (scalar.code == kDLUInt) return scalar.value.u64;
  Invalid("a scalar's code must be kDLFloat, kDLInt or kDLUInt");
}

// The options point into `numbers`.
LaunchOptions Convert(const KilnLaunchOptions& options, std::vector<Number>& numbers) {
  numbers.clear();
  for (const KilnScalar& scalar : ListOf(options.scalars, options.scalar_count, "scalars")) {
    numbers.push_back(ToNumber(scalar));
  }
  return {
      .scalars = numbers,
      .stream = options.stream,
      .scratch = ListOf(static_cast<std::byte*>(options.scratch), options.scratch_bytes, "scratch"),
      .allocator = {options.allocate, options.release, options.allocator_context},
      .parallel_for = {options.parallel_for, options.parallel_context},
      .threads = options.threads};
}

KilnTensorType DeclaredType(const Plan& plan, const TensorSpec& spec) {
  KilnTensorType type{ToDLPack(spec.dtype), static_cast<int32_t>(spec.shape.size()), {}};
  std::ranges::transform(spec.shape, type.shape, [&](Slot slot) -> int64_t {
    if (slot < plan.symbol_count) return -1;
    const Formula& formula = plan.formulas[slot - plan.symbol_count];
    return formula.op == Formula::Op::kConstant ? formula.a : -1;
  });
  return type;
}

}  // namespace
}  // namespace kiln

using namespace kiln::c;

const char* kiln_last_error() { return last_error.c_str(); }

uint32_t kiln_artifact_abi() { return kiln::kArtifactAbi; }

KilnStatus kiln_target(DLDevice device, char* target, size_t capacity) {
  return Guard([&] {
    const bool on_gpu = device.device_type == kDLCUDA;
    if (!on_gpu && device.device_type != kDLCPU) kiln::Invalid("the device is no CPU or CUDA GPU");
    const std::string text =
        kiln::ResolveTarget(on_gpu ? "cuda" : "host", device.device_id).ToString();
    if (capacity <= text.size()) kiln::Invalid("the target needs {} bytes", text.size() + 1);
    std::copy_n(text.c_str(), text.size() + 1, &Required(target, "target"));
  });
}

KilnStatus kiln_load(const void* artifact, size_t size, KilnKernel** kernel) {
  return Guard([&] {
    KilnKernel*& result = Required(kernel, "kernel");
    result = nullptr;
    result = new KilnKernel(BytesOf(artifact, size, "artifact"));
  });
}

void kiln_free(KilnKernel* kernel) { delete kernel; }

KilnSignature kiln_signature(const KilnKernel* kernel) {
  if (kernel == nullptr) return {};  // NOLINT(bugprone-invalid-enum-default-initialization)
  const kiln::Plan& plan = kernel->plan();
  return {kernel->target().is_cuda() ? kDLCUDA : kDLCPU, plan.inputs.size(), plan.outputs.size(),
          plan.scalar_count};
}

KilnStatus kiln_input_type(const KilnKernel* kernel, size_t input, KilnTensorType* type) {
  return Guard([&] {
    const kiln::Plan& plan = Required(kernel, "kernel").plan();
    if (input >= plan.inputs.size()) kiln::Invalid("the kernel has no input {}", input);
    Required(type, "type") = kiln::DeclaredType(plan, plan.inputs[input]);
  });
}

KilnStatus kiln_output_types(const KilnKernel* kernel, const DLTensor* inputs, size_t input_count,
                             KilnTensorType* types) {
  if (types == nullptr) return Guard([&] { Required(types, "types"); });
  return kiln_launch_sizes(kernel, inputs, input_count, nullptr, types, nullptr);
}

KilnStatus kiln_scratch_size(const KilnKernel* kernel, const DLTensor* inputs, size_t input_count,
                             size_t* bytes) {
  if (bytes == nullptr) return Guard([&] { Required(bytes, "bytes"); });
  return kiln_launch_sizes(kernel, inputs, input_count, nullptr, nullptr, bytes);
}

KilnStatus kiln_launch_sizes(const KilnKernel* kernel, const DLTensor* inputs, size_t input_count,
                             const KilnLaunchOptions* options, KilnTensorType* types,
                             size_t* scratch_bytes) {
  return Guard([&] {
    std::vector<kiln::Number> numbers;
    if (options != nullptr) kiln::Convert(*options, numbers);
    const kiln::Call call(Required(kernel, "kernel"), ListOf(inputs, input_count, "inputs"),
                          numbers);
    for (size_t i = 0; types != nullptr && i < kernel->plan().outputs.size(); ++i) {
      types[i] = call.output_type(i);
    }
    if (scratch_bytes != nullptr) *scratch_bytes = call.scratch_bytes();
  });
}

KilnStatus kiln_launch(const KilnKernel* kernel, const DLTensor* inputs, size_t input_count,
                       const DLTensor* outputs, size_t output_count,
                       const KilnLaunchOptions* options) {
  return Guard([&] {
    // A launch is done with these before any callback could start another on this thread.
    thread_local std::vector<kiln::Number> numbers;
    Required(kernel, "kernel")
        .Launch(ListOf(inputs, input_count, "inputs"), ListOf(outputs, output_count, "outputs"),
                options != nullptr ? kiln::Convert(*options, numbers) : kiln::LaunchOptions{});
  });
}

KilnStatus kiln_check(const KilnKernel* kernel) {
  return Guard([&] { Required(kernel, "kernel").Check(); });
}
