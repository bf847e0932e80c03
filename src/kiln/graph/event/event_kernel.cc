#include "kiln/graph/event/event_kernel.h"

#include <algorithm>
#include <set>

#include "kiln/base/error.h"
#include "kiln/graph/context.h"
#include "kiln/graph/node_checker.h"
#include "kiln/graph/size_limits.h"
#include "kiln/graph/symbol_table.h"
#include "kiln/graph/symbol_uses.h"

namespace kiln {
namespace {

// What a value depends on, as far as its gradient is concerned.
struct Ancestry {
  bool has_parameter = false;
  std::optional<ValueId> underivable;
};

std::vector<Ancestry> TraceAncestry(const EventKernel& kernel) {
  std::vector<Ancestry> all;
  for (const KernelInstruction& instruction : kernel.instructions) {
    Ancestry own{.has_parameter = instruction.op == InstructionOp::kParameter};
    instruction.for_each_operand([&](ValueId operand) {
      own.has_parameter |= all[operand].has_parameter;
      own.underivable = std::max(own.underivable, all[operand].underivable);
    });
    if (instruction.op == InstructionOp::kSolveRowAdjointElement ||
        (instruction.op == InstructionOp::kSubgroupReduce && own.has_parameter)) {
      own.underivable = all.size();
    }
    // An integer is constant between its jumps, so no derivative passes through one.
    all.push_back(kernel.kinds[all.size()].form == ValueKind::Form::kU32 ? Ancestry{} : own);
  }
  return all;
}

void CheckNewName(const std::string& name, std::set<std::string_view>& taken) {
  CheckName(name);
  if (!taken.insert(name).second) Invalid("the name is used twice");
}

void CheckInput(const EventKernel& kernel, const Input& input) {
  KindOf(input);
  const Extent& events = input.type.shape[0];
  if (!events.AsSymbol() && events.AsConstant().value_or(-1) < 0) {
    Invalid("the number of events must be one symbol, or a number that is not negative");
  }
  if (events != kernel.EventCount()) {
    Invalid("its first extent is {}, but the first input's is {}; all inputs share one",
            events.ToString(kernel.symbols), kernel.EventCount().ToString(kernel.symbols));
  }
  CheckShapeLimits(input.type.shape);
  if (!input.strides.empty() && input.strides.size() != input.type.shape.size()) {
    Invalid("{} strides are given for rank {}", input.strides.size(), input.type.shape.size());
  }
}

void CheckInputs(const EventKernel& kernel) {
  std::set<std::string_view> names;
  for (const Input& input : kernel.inputs) {
    InContext([&] { return "input " + Quote(input.name); },
              [&] {
                CheckNewName(input.name, names);
                CheckInput(kernel, input);
              });
  }
  for (const std::string& symbol : kernel.symbols) CheckName(symbol, "symbol");
  CheckSymbolsAreBound({.symbols = kernel.symbols, .inputs = kernel.inputs});
}

void CheckWeights(const EventKernel& kernel, const EventOutput& output) {
  if (output.reduce == EventReduce::kNone) Invalid("'weights' needs 'reduce'");
  if (*output.weights >= kernel.inputs.size()) {
    Invalid("weights {} is out of range for {} inputs", *output.weights, kernel.inputs.size());
  }
  const Input& input = kernel.inputs[*output.weights];
  if (KindOf(input).form != ValueKind::Form::kReal) {
    Invalid("weights must be real, but input {} is a {}", Quote(input.name),
            KindOf(input).ToString());
  }
}

void CheckGradient(const EventKernel& kernel, const EventOutput& output, const Ancestry& ancestry) {
  if (std::ssize(output.gradient) > kMaxScalars) {
    Invalid("a gradient lists at most {} parameters", kMaxScalars);
  }
  if (const uint32_t last = std::ranges::max(output.gradient);
      last >= kernel.demands.scalar_count) {
    Invalid("gradient index {} is out of range for {} parameters", last,
            kernel.demands.scalar_count);
  }
  if (ancestry.underivable) {
    Invalid("the value depends on instruction {}, a {} that has no derivative",
            *ancestry.underivable, kernel.instructions[*ancestry.underivable].diagnostic_name());
  }
}

void CheckOutput(const EventKernel& kernel, const EventOutput& output,
                 std::span<const Ancestry> ancestry) {
  if (output.value >= kernel.kinds.size()) {
    Invalid("value {} is out of range for {} instructions", output.value, kernel.kinds.size());
  }
  const ValueKind& kind = kernel.kinds[output.value];
  if (!kind.IsScalar() && (output.reduce != EventReduce::kNone || !output.gradient.empty())) {
    Invalid("'reduce' and 'gradient' need a real or complex scalar, but value {} is a {}",
            output.value, kind.ToString());
  }
  if (output.weights) CheckWeights(kernel, output);
  if (!output.gradient.empty()) CheckGradient(kernel, output, ancestry[output.value]);
  CheckShapeLimits(kernel.TypeOf(output).shape);
}

}  // namespace

TensorType EventKernel::TypeOf(const EventOutput& output) const {
  const ValueKind& kind = kinds[output.value];
  TensorType type{kF64, {}};
  if (output.reduce == EventReduce::kNone) {
    type = {precision, {EventCount()}};
    if (kind.IsComplex()) type.dtype = precision == kF64 ? kC128 : kC64;
    if (kind.form == ValueKind::Form::kU32) type.dtype = kU32;
    if (kind.IsComplex() && !kind.IsScalar()) type.shape.emplace_back(kind.rows);
    if (kind.form == ValueKind::Form::kMatrix) type.shape.emplace_back(kind.cols);
  }
  if (!output.gradient.empty()) type.shape.emplace_back(std::ssize(output.gradient));
  return type;
}

void Check(EventKernel& kernel) {
  if (kernel.precision != kF64 && kernel.precision != kF32) {
    Invalid("precision is {}; it must be f64 or f32", NameOf(kernel.precision));
  }
  if (kernel.instructions.empty()) Invalid("there are no instructions");
  if (kernel.outputs.empty()) Invalid("there are no outputs");
  if (std::max({kernel.instructions.size(), kernel.inputs.size(), kernel.outputs.size()}) >
      kMaxNodes) {
    Invalid("a kernel has at most {} instructions, inputs or outputs", kMaxNodes);
  }
  CheckInputs(kernel);

  kernel.kinds.clear();
  kernel.demands = {};
  for (const KernelInstruction& instruction : kernel.instructions) {
    const auto place = [&] {
      return Format("instruction {} ({})", kernel.kinds.size(), instruction.diagnostic_name());
    };
    kernel.kinds.push_back(
        InContext(place, [&] { return InferKind(instruction, kernel.kinds, kernel.inputs); }));
    if (instruction.op == InstructionOp::kParameter) {
      kernel.demands.scalar_count = std::max(kernel.demands.scalar_count, instruction.index + 1);
    }
  }

  const std::vector<Ancestry> ancestry = TraceAncestry(kernel);
  std::set<std::string_view> names;
  for (const EventOutput& output : kernel.outputs) {
    InContext([&] { return "output " + Quote(output.name); },
              [&] {
                CheckNewName(output.name, names);
                CheckOutput(kernel, output, ancestry);
              });
  }
}

}  // namespace kiln
