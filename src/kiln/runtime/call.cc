// The checks that every launch makes.

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/executor.h"
#include "kiln/runtime/formulas.h"
#include "kiln/runtime/kernel.h"

namespace kiln {
namespace {

// One input or output of a launch, with what a message needs to name it.
struct Operand {
  const DLTensor& tensor;
  const TensorSpec& spec;
  const char* role;
  const std::vector<std::string>& names;
  size_t position;

  [[gnu::cold]] std::string Name() const {
    return Format("{} {}", role,
                  position < names.size() ? Quote(names[position]) : Format("{}", position));
  }
};

Operand InputOf(const Kernel& kernel, std::span<const DLTensor> inputs, size_t i) {
  return {inputs[i], kernel.plan().inputs[i], "input", kernel.names().inputs, i};
}

Operand OutputOf(const Kernel& kernel, std::span<const DLTensor> outputs, size_t i) {
  return {outputs[i], kernel.plan().outputs[i], "output", kernel.names().outputs, i};
}

void CheckCount(const char* noun, size_t given, size_t wanted) {
  if (given == wanted) return;
  Invalid("the kernel takes {} {}{}, but got {}", wanted, noun, wanted == 1 ? "" : "s", given);
}

void CheckDTypeAndRank(const Operand& operand) {
  static constexpr auto kTypes = [] {
    std::array<DLDataType, kTensorDTypeCount> types{};
    for (size_t i = 0; i < types.size(); ++i) types[i] = ToDLPack(static_cast<DType>(i));
    return types;
  }();
  const auto& [tensor, spec, role, names, position] = operand;
  const DLDataType wanted = kTypes[static_cast<size_t>(spec.dtype)];
  if (std::bit_cast<uint32_t>(tensor.dtype) != std::bit_cast<uint32_t>(wanted)) {
    const std::optional<DType> given = FromDLPack(tensor.dtype);
    if (given != spec.dtype) {
      Invalid("{} has {}, but the kernel takes {}", operand.Name(),
              given ? Format("dtype {}", NameOf(*given)) : "a dtype that kiln lacks",
              NameOf(spec.dtype));
    }
  }
  if (std::cmp_not_equal(tensor.ndim, spec.shape.size())) {
    Invalid("{} has rank {}, but the kernel takes rank {}", operand.Name(), tensor.ndim,
            spec.shape.size());
  }
  if (tensor.ndim != 0 && tensor.shape == nullptr) Invalid("{} has no shape", operand.Name());
}

std::vector<int64_t> ValuesOf(std::span<const Slot> slots, std::span<const int64_t> table) {
  std::vector<int64_t> values;
  for (const Slot slot : slots) values.push_back(table[slot]);
  return values;
}

void CheckShape(const Operand& operand, const Plan& plan, std::span<const int64_t> table) {
  const std::span<const Slot> slots = operand.spec.shape;
  for (size_t axis = 0; axis < slots.size(); ++axis) {
    if (operand.tensor.shape[axis] == table[slots[axis]]) continue;
    Invalid("{} has shape {}, but the kernel takes {}{}", operand.Name(),
            ListToString(ShapeOf(operand.tensor)), ListToString(ValuesOf(slots, table)),
            slots[axis] < plan.symbol_count ? " to match an earlier extent" : "");
  }
}

int64_t ScalarAsExtent(const Plan& plan, std::span<const Number> scalars, uint32_t slot) {
  CheckCount("scalar", scalars.size(), plan.scalar_count);
  const std::optional<uint64_t> bits = ToIntegerBits(scalars[slot], kU64);
  if (!bits || *bits >> 48 != 0) {
    Invalid("scalar {} is {}, but as an extent it must be a whole number from 0 to 2^48 - 1", slot,
            ToString(scalars[slot]));
  }
  return static_cast<int64_t>(*bits);
}

// Gives -1 if the stride does not matter. One that no symbol fits is left for Place() to find.
int64_t StrideInUnits(const DLTensor& tensor, uint32_t axis, int64_t unit) {
  const std::span<const int64_t> shape = ShapeOf(tensor);
  if (shape[axis] == 1 || std::ranges::count(shape, 0) != 0) return -1;
  const int64_t stride = tensor.strides != nullptr ? tensor.strides[axis]
                                                   : *CheckedElementCount(shape.subspan(axis + 1));
  return std::max<int64_t>(stride / unit, 1);
}

// Returns whether any symbol has a new value.
bool BindSymbols(const Plan& plan, std::span<const DLTensor> inputs,
                 std::span<const Number> scalars, Workspace& workspace) {
  if (plan.symbol_count == 0) return false;
  std::vector<int64_t>& symbols = workspace.symbols;
  symbols.assign(plan.symbol_count, -1);
  for (const auto& [kind, symbol, index, axis, unit] : plan.bindings) {
    if (kind == SymbolBinding::Kind::kScalar)
      symbols[symbol] = ScalarAsExtent(plan, scalars, index);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::span<const Slot> slots = plan.inputs[i].shape;
    for (size_t axis = 0; axis < slots.size(); ++axis) {
      const Slot slot = slots[axis];
      if (slot < symbols.size() && symbols[slot] < 0) symbols[slot] = inputs[i].shape[axis];
    }
  }
  for (const auto& [kind, symbol, index, axis, unit] : plan.bindings) {
    if (symbols[symbol] < 0) symbols[symbol] = StrideInUnits(inputs[index], axis, unit);
  }
  std::ranges::replace(symbols, -1, 1);
  if (std::equal(symbols.begin(), symbols.end(), workspace.table.begin())) return false;
  std::ranges::copy(symbols, workspace.table.begin());
  return true;
}

void CheckRequirements(const Plan& plan, std::span<const int64_t> table) {
  for (const Requirement& requirement : plan.requirements) {
    if (table[requirement.value] < 0) Invalid("{}", requirement.message);
  }
  if (table[plan.scratch_bytes] < 0) Invalid("the inputs' shapes give a negative scratch size");
}

void FindOutputTypes(const Kernel& kernel, Workspace& workspace) {
  const std::vector<TensorSpec>& outputs = kernel.plan().outputs;
  workspace.output_types.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::span<const Slot> slots = outputs[i].shape;
    KilnTensorType& type = workspace.output_types[i];
    type.dtype = ToDLPack(outputs[i].dtype);
    type.ndim = static_cast<int32_t>(slots.size());
    std::ranges::transform(slots, type.shape, [&](Slot slot) { return workspace.table[slot]; });
    if (const std::span shape(type.shape, slots.size()); !CheckedElementCount(shape)) {
      Invalid("{} would have shape {}, but a tensor has from 0 to 2^48 - 1 elements",
              Operand{DLTensor{.device = {kDLCPU}}, outputs[i], "output", kernel.names().outputs, i}
                  .Name(),
              ListToString(shape));
    }
  }
}

// Finds the bytes that a tensor of the right shape covers. Returns false if its strides are not
// the kernel's; those of an empty tensor, or along an extent of 1, do not matter.
bool Place(const Operand& operand, std::span<const int64_t> table, Placement& placement) {
  const auto& [tensor, spec, role, names, position] = operand;
  const uint64_t address = reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
  placement = {address, address, address};
  if (std::ranges::count(ShapeOf(tensor), 0) != 0) return true;

  const int64_t element_bytes = SizeOf(spec.dtype);
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const int64_t extent = tensor.shape[axis];
    if (extent == 1) continue;
    const int64_t stride = tensor.strides != nullptr ? tensor.strides[axis] : dense;
    if (stride != (spec.strides.empty() ? dense : table[spec.strides[axis]])) return false;
    int64_t reach = 0;
    if (__builtin_mul_overflow(stride, (extent - 1) * element_bytes, &reach)) {
      Invalid("{} has a stride of {}, which overflows an address", operand.Name(), stride);
    }
    (reach < 0 ? placement.begin : placement.end) += reach;
    dense *= extent;
  }
  placement.end += element_bytes;
  placement.staged = (address & (spec.alignment - 1)) != 0;
  return true;
}

[[noreturn]] void RefuseStrides(const Operand& operand, std::span<const int64_t> table) {
  const auto& [tensor, spec, role, names, position] = operand;
  const std::string given = tensor.strides != nullptr
                                ? "has strides " + ListToString({tensor.strides, spec.shape.size()})
                                : "is row-major";
  const std::string wanted = spec.strides.empty()
                                 ? "a row-major tensor"
                                 : "strides " + ListToString(ValuesOf(spec.strides, table));
  Invalid("{} {}, but the kernel was compiled for {}", operand.Name(), given, wanted);
}

std::string DeviceName(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return "the host";
  if (device.device_type == kDLCUDA) return Format("GPU {}", device.device_id);
  return Format("a device of DLPack type {}", static_cast<int>(device.device_type));
}

void CheckMemory(const Operand& operand, const Placement& placement, DLDevice wanted) {
  const auto [type, id] = operand.tensor.device;
  if (wanted.device_type == kDLCPU) {
    if (type != kDLCPU && type != kDLCUDAHost) {
      Invalid("{} is on {}, but the kernel was compiled for the host", operand.Name(),
              DeviceName({type, id}));
    }
  } else if (type != kDLCUDA && type != kDLCUDAManaged) {
    Invalid("{} is on {}, but the kernel was compiled for CUDA", operand.Name(),
            DeviceName({type, id}));
  } else if (type == kDLCUDA && id != wanted.device_id) {
    Invalid("{} is on GPU {}, but the launch is on GPU {}", operand.Name(), id, wanted.device_id);
  }
  if (operand.tensor.data == nullptr && placement.bytes() != 0) {
    Invalid("{} has no data", operand.Name());
  }
}

void ConvertScalars(const Plan& plan, std::span<const Number> scalars,
                    std::vector<uint64_t>& words) {
  CheckCount("scalar", scalars.size(), plan.scalar_count);
  words.clear();
  for (const auto& [slot, dtype] : plan.scalars) {
    const Number& number = scalars[slot];
    if (dtype == kF64) {
      words.push_back(std::bit_cast<uint64_t>(ToDouble(number)));
    } else if (dtype == kF32) {
      words.push_back(std::bit_cast<uint32_t>(static_cast<float>(ToDouble(number))));
    } else if (const std::optional<uint64_t> bits = ToIntegerBits(number, dtype)) {
      words.push_back(*bits);
    } else {
      Invalid("scalar {} is {}, but must be a whole number that fits {}", slot, ToString(number),
              NameOf(dtype));
    }
  }
}

void SortOutputs(const Kernel& kernel, std::span<const DLTensor> outputs, Workspace& workspace) {
  const std::vector<Placement>& placed = workspace.outputs;
  std::vector<uint32_t>& order = workspace.outputs_by_address;
  order.clear();
  for (uint32_t i = 0; i < placed.size(); ++i) {
    if (placed[i].bytes() != 0) order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](uint32_t i) { return placed[i].begin; });
  for (size_t i = 1; i < order.size(); ++i) {
    if (placed[order[i]].begin >= placed[order[i - 1]].end) continue;
    Invalid("{} overlaps {}", OutputOf(kernel, outputs, order[i]).Name(),
            OutputOf(kernel, outputs, order[i - 1]).Name());
  }
}

// An output that would overwrite an input too early is written elsewhere and copied at the end.
void StageOverlaps(const Plan& plan, Workspace& workspace) {
  const std::vector<uint32_t>& order = workspace.outputs_by_address;
  const auto end_of = [&](uint32_t output) { return workspace.outputs[output].end; };
  for (uint32_t i = 0; i < workspace.inputs.size(); ++i) {
    const Placement& input = workspace.inputs[i];
    if (input.staged || input.bytes() == 0) continue;
    for (auto next = std::ranges::upper_bound(order, input.begin, {}, end_of);
         next != order.end() && workspace.outputs[*next].begin < input.end; ++next) {
      Placement& output = workspace.outputs[*next];
      const bool in_place = output.address == input.address &&
                            std::ranges::binary_search(plan.aliases, Plan::Alias{*next, i});
      if (!in_place) output.staged = true;
    }
  }
}

void CheckScratch(std::span<const std::byte> scratch, size_t wanted, const Workspace& workspace) {
  const auto begin = reinterpret_cast<uint64_t>(scratch.data());
  if (scratch.size() < wanted || begin % kScratchAlignment != 0) {
    Invalid("the scratch must be {} bytes or more, aligned to {}", wanted, kScratchAlignment);
  }
  const auto overlaps = [&](const Placement& tensor) {
    return std::max(tensor.begin, begin) < std::min(tensor.end, begin + wanted);
  };
  if (std::ranges::any_of(workspace.inputs, overlaps) ||
      std::ranges::any_of(workspace.outputs, overlaps)) {
    Invalid("the scratch overlaps an input or an output");
  }
}

// A stack, since an allocator or a work-stealing pool may start another launch on this thread.
thread_local std::unique_ptr<Workspace> idle_workspaces;

Workspace* TakeWorkspace() {
  std::unique_ptr<Workspace>& idle = idle_workspaces;
  if (!idle) return new Workspace;
  Workspace* workspace = idle.release();
  idle = std::move(workspace->next_idle);
  return workspace;
}

}  // namespace

void Call::Recycle::operator()(Workspace* workspace) const {
  std::unique_ptr<Workspace>& idle = idle_workspaces;
  workspace->next_idle = std::move(idle);
  idle.reset(workspace);
}

Call::Call(const Kernel& kernel, std::span<const DLTensor> inputs, std::span<const Number> scalars)
    : kernel_(kernel), inputs_(inputs), workspace_(TakeWorkspace()), misfit_(inputs.size()) {
  const Plan& plan = kernel.plan();
  Workspace& workspace = *workspace_;
  CheckCount("input", inputs.size(), plan.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Operand input = InputOf(kernel, inputs, i);
    CheckDTypeAndRank(input);
    if (!CheckedElementCount(ShapeOf(input.tensor))) {
      Invalid("{} has shape {}, but a tensor has from 0 to 2^48 - 1 elements", input.Name(),
              ListToString(ShapeOf(input.tensor)));
    }
  }

  // The table counts as known only once every check has passed.
  const bool same_kernel = std::exchange(workspace.kernel_id, 0) == kernel.id_;
  workspace.table.resize(plan.symbol_count + plan.formulas.size());
  const bool fresh = BindSymbols(plan, inputs, scalars, workspace) || !same_kernel;
  if (fresh && !EvaluateFormulas(plan, workspace.table)) {
    Invalid("the inputs' shapes make an extent overflow 64 bits");
  }
  workspace.inputs.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Operand input = InputOf(kernel, inputs, i);
    CheckShape(input, plan, workspace.table);
    if (!Place(input, workspace.table, workspace.inputs[i])) misfit_ = std::min(misfit_, i);
  }
  if (fresh) {
    CheckRequirements(plan, workspace.table);
    FindOutputTypes(kernel, workspace);
  }
  workspace.kernel_id = kernel.id_;
}

const KilnTensorType& Call::output_type(size_t output) const {
  return workspace_->output_types[output];
}

size_t Call::scratch_bytes() const { return workspace_->table[kernel_.plan().scratch_bytes]; }

bool Call::IsBrief() const {
  constexpr int64_t kBriefWork = 1 << 20;
  if (kernel_.target().is_cuda()) return false;
  const std::span<const int64_t> table = workspace_->table;
  int64_t work = 0;
  for (const Step& step : kernel_.plan().steps) {
    if (table[step.count] <= 0) continue;
    if (step.kind == Step::Kind::kRepeat) return false;
    work += std::min(kBriefWork, table[step.kind == Step::Kind::kZero ? step.count : step.work]);
  }
  return work < kBriefWork;
}

void Call::Run(std::span<const DLTensor> outputs, const LaunchOptions& options) && {
  const Plan& plan = kernel_.plan();
  Workspace& workspace = *workspace_;
  CheckCount("output", outputs.size(), plan.outputs.size());
  const DLTensor& first = inputs_.empty() ? outputs.front() : inputs_.front();
  const DLDevice device =
      kernel_.target().is_cuda() ? DLDevice{kDLCUDA, first.device.device_id} : kCpuDevice;

  if (!strides_match()) RefuseStrides(InputOf(kernel_, inputs_, misfit_), workspace.table);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    CheckMemory(InputOf(kernel_, inputs_, i), workspace.inputs[i], device);
  }
  workspace.outputs.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Operand output = OutputOf(kernel_, outputs, i);
    CheckDTypeAndRank(output);
    CheckShape(output, plan, workspace.table);
    if (!Place(output, workspace.table, workspace.outputs[i])) {
      RefuseStrides(output, workspace.table);
    }
    CheckMemory(output, workspace.outputs[i], device);
  }
  ConvertScalars(plan, options.scalars, workspace.scalars);
  if (!options.scratch.empty()) CheckScratch(options.scratch, scratch_bytes(), workspace);
  SortOutputs(kernel_, outputs, workspace);
  StageOverlaps(plan, workspace);
  kernel_.executor_->Run({plan, workspace, options, device.device_id});
}

}  // namespace kiln
