#include "kiln/proto/event_proto.h"

#include "kiln/base/error.h"
#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/context.h"
#include "kiln/proto/tensor_proto.h"

namespace kiln {
namespace {

using enum InstructionOp;

KernelInstruction ReadInstruction(const v1::KernelInstruction& message) {
  const InstructionInfo& info = InstructionNamed(message.op());
  KernelInstruction instruction{info.op, {message.operands().begin(), message.operands().end()}};
  for (const auto& [name, member] : info.integers) {
    const auto field = message.fields().find(name);
    if (field == message.fields().end()) Invalid("the field '{}' is missing", name);
    instruction.*member = field->second;
  }
  if (message.fields().size() != info.integers.size()) {
    Invalid("it has a field that '{}' does not take", info.name);
  }
  if (info.op == kRealConstant) {
    instruction.value = message.re();
  } else if (info.op == kComplexConstant) {
    instruction.value = {message.re(), message.im()};
  } else if (info.op == kUnary) {
    instruction.unary = static_cast<UnaryFn>(FindWord(message.fn(), kUnaryFnNames));
  } else if (info.op == kBinary) {
    instruction.binary = static_cast<BinaryFn>(FindWord(message.fn(), kBinaryFnNames));
  } else if (info.op == kSubgroupReduce) {
    instruction.subgroup = SubgroupReduceOpFromTag(message.subgroup_tag());
  } else if (!info.functions.empty()) {
    instruction.function = info.FunctionNamed(message.fn());
  }
  if (instruction.unary == UnaryFn::kPowI) instruction.exponent = message.exponent();
  return instruction;
}

void WriteInstruction(const KernelInstruction& instruction, v1::KernelInstruction* message) {
  const InstructionInfo& info = InfoOf(instruction.op);
  message->set_op(info.name);
  message->mutable_operands()->Assign(instruction.arguments.begin(), instruction.arguments.end());
  for (const auto& [name, member] : info.integers) {
    (*message->mutable_fields())[name] = instruction.*member;
  }
  if (info.op == kRealConstant || info.op == kComplexConstant) {
    message->set_re(instruction.value.real());
    message->set_im(instruction.value.imag());
  } else if (info.op == kUnary) {
    message->set_fn(kUnaryFnNames[static_cast<size_t>(instruction.unary)]);
    message->set_exponent(instruction.exponent);
  } else if (info.op == kBinary) {
    message->set_fn(kBinaryFnNames[static_cast<size_t>(instruction.binary)]);
  } else if (info.op == kSubgroupReduce) {
    message->set_subgroup_tag(InfoOf(instruction.subgroup).tag());
  } else if (!info.functions.empty()) {
    message->set_fn(NameOf(instruction.function));
  }
}

EventOutput ReadOutput(const v1::EventOutput& message) {
  if (!v1::EventOutput::Reduce_IsValid(message.reduce())) {
    Invalid("output {}: {} is not the code of a reduction", Quote(message.name()),
            static_cast<int>(message.reduce()));
  }
  EventOutput output{message.name(), message.value(), static_cast<EventReduce>(message.reduce())};
  if (message.has_weights()) output.weights = message.weights();
  output.gradient.assign(message.gradient().begin(), message.gradient().end());
  return output;
}

void WriteOutput(const EventOutput& output, v1::EventOutput* message) {
  message->set_name(output.name);
  message->set_value(output.value);
  message->set_reduce(static_cast<v1::EventOutput::Reduce>(output.reduce));
  if (output.weights) message->set_weights(*output.weights);
  message->mutable_gradient()->Assign(output.gradient.begin(), output.gradient.end());
}

}  // namespace

EventKernel FromProto(const v1::EventKernel& message) {
  EventKernel kernel;
  if (message.precision() != v1::DTYPE_UNSPECIFIED)
    kernel.precision = FromProto(message.precision());
  kernel.symbols = SymbolsFromProto(message.symbols()).names();
  for (const v1::Input& input : message.inputs()) {
    const auto place = [&] { return "input " + Quote(input.name()); };
    kernel.inputs.push_back(
        InContext(place, [&] { return FromProto(input, kernel.symbols.size()); }));
  }
  for (const v1::KernelInstruction& instruction : message.instructions()) {
    const auto place = [&] { return Format("instruction {}", kernel.instructions.size()); };
    kernel.instructions.push_back(InContext(place, [&] { return ReadInstruction(instruction); }));
  }
  for (const v1::EventOutput& output : message.outputs()) {
    kernel.outputs.push_back(ReadOutput(output));
  }
  Check(kernel);
  return kernel;
}

void ToProto(const EventKernel& kernel, v1::EventKernel* message) {
  message->set_precision(ToProto(kernel.precision));
  message->mutable_symbols()->Assign(kernel.symbols.begin(), kernel.symbols.end());
  for (const Input& input : kernel.inputs) ToProto(input, message->add_inputs());
  for (const KernelInstruction& instruction : kernel.instructions) {
    WriteInstruction(instruction, message->add_instructions());
  }
  for (const EventOutput& output : kernel.outputs) WriteOutput(output, message->add_outputs());
}

}  // namespace kiln
