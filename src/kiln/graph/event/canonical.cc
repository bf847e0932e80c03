#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include "kiln/base/error.h"
#include "kiln/graph/event/event_kernel.h"
#include "kiln/graph/substitute.h"

namespace kiln {
namespace {

using Words = std::vector<uint64_t>;

// Everything about an instruction but which values it reads.
Words Fields(const KernelInstruction& instruction) {
  Words words = {static_cast<uint64_t>(instruction.op),
                 static_cast<uint64_t>(instruction.unary),
                 static_cast<uint64_t>(instruction.binary),
                 static_cast<uint64_t>(instruction.subgroup),
                 std::bit_cast<uint64_t>(instruction.value.real()),
                 std::bit_cast<uint64_t>(instruction.value.imag()),
                 static_cast<uint64_t>(instruction.exponent),
                 instruction.arguments.size()};
  for (const auto& field : InfoOf(instruction.op).integers) {
    words.push_back(instruction.*field.member);
  }
  if (!InfoOf(instruction.op).functions.empty()) {
    words.push_back(static_cast<uint64_t>(instruction.function));
  }
  return words;
}

Words Encode(const KernelInstruction& instruction) {
  Words words = Fields(instruction);
  instruction.for_each_operand([&](ValueId operand) { words.push_back(operand); });
  return words;
}

double OneNan(double value) {
  return std::isnan(value) ? std::numeric_limits<double>::quiet_NaN() : value;
}

bool IsSumOrProduct(const KernelInstruction& instruction) {
  return instruction.op == InstructionOp::kAdd || instruction.op == InstructionOp::kMul;
}

// Gives each meaning one spelling.
KernelInstruction Respell(KernelInstruction instruction) {
  using enum InstructionOp;
  instruction.value = {OneNan(instruction.value.real()), OneNan(instruction.value.imag())};
  if (instruction.op == kComplexConstant && instruction.value.imag() == 0) {
    return {.op = kRealConstant, .value = instruction.value.real()};
  }
  if (instruction.op == kBinary && instruction.binary == BinaryFn::kAdd) {
    return {.op = kAdd, .arguments = instruction.arguments};
  }
  if (instruction.op == kBinary && instruction.binary == BinaryFn::kMul) {
    return {.op = kMul, .arguments = instruction.arguments};
  }
  return instruction;
}

// Instructions without repeats.
class DistinctInstructions {
 public:
  ValueId Add(KernelInstruction instruction) {
    std::vector<ValueId>& operands = instruction.arguments;
    if (IsSumOrProduct(instruction)) {
      if (operands.size() == 1) return operands[0];
      // Lists fold from the left, so only their first two entries commute.
      if (digests_[operands[1]] < digests_[operands[0]]) std::swap(operands[0], operands[1]);
    }
    const auto [entry, is_new] = numbers_.emplace(Encode(instruction), instructions_.size());
    if (is_new) {
      digests_.push_back(Digest(instruction));
      instructions_.push_back(std::move(instruction));
    }
    return entry->second;
  }

  const std::vector<KernelInstruction>& instructions() const { return instructions_; }

 private:
  // Depends on the expression alone, never on numbering. A collision only costs a cache miss.
  uint64_t Digest(const KernelInstruction& instruction) const {
    uint64_t digest = 0;
    const auto mix = [&](uint64_t word) {
      digest = (digest + word + 1) * 0x9E3779B97F4A7C15;
      digest ^= digest >> 29;
    };
    std::ranges::for_each(Fields(instruction), mix);
    instruction.for_each_operand([&](ValueId operand) { mix(digests_[operand]); });
    return digest;
  }

  std::vector<KernelInstruction> instructions_;
  std::vector<uint64_t> digests_;
  std::map<Words, ValueId> numbers_;
};

// Copies values, depth first, each after its operands.
class DepthFirstCopy {
 public:
  explicit DepthFirstCopy(const std::vector<KernelInstruction>& source)
      : source_(source), numbers_(source.size()) {}

  ValueId Copy(ValueId root) {
    std::vector<std::pair<ValueId, size_t>> path = {{root, 0}};
    while (!numbers_[root]) {
      auto& [value, next] = path.back();
      const std::span<const ValueId> operands = source_[value].operands();
      if (next < operands.size()) {
        const ValueId operand = operands[next++];
        if (!numbers_[operand]) path.emplace_back(operand, 0);
        continue;
      }
      numbers_[value] = copies_.size();
      copies_.push_back(source_[value]);
      for (ValueId& operand : copies_.back().arguments) operand = *numbers_[operand];
      path.pop_back();
    }
    return *numbers_[root];
  }

  std::vector<KernelInstruction> Take() { return std::move(copies_); }

 private:
  const std::vector<KernelInstruction>& source_;
  std::vector<std::optional<ValueId>> numbers_;
  std::vector<KernelInstruction> copies_;
};

void AppendExtent(const Extent& extent, bool names_symbols, Words& words) {
  words.push_back(extent.constant());
  words.push_back(extent.terms().size());
  for (const Extent::Term& term : extent.terms()) {
    words.push_back(term.coefficient);
    words.push_back(term.symbols.size());
    if (names_symbols) words.insert(words.end(), term.symbols.begin(), term.symbols.end());
  }
}

}  // namespace

EventKernel Canonicalize(const EventKernel& kernel) {
  DistinctInstructions distinct;
  std::vector<ValueId> merged;
  for (KernelInstruction instruction : kernel.instructions) {
    for (ValueId& operand : instruction.arguments) operand = merged[operand];
    merged.push_back(distinct.Add(Respell(std::move(instruction))));
  }
  // The last parameter stays even if unused, since it says how many a launch gives.
  std::optional<ValueId> last_parameter;
  if (const uint32_t count = kernel.demands.scalar_count; count > 0) {
    last_parameter = distinct.Add({.op = InstructionOp::kParameter, .index = count - 1});
  }

  const Graph columns = WithCanonicalSymbols({.symbols = kernel.symbols, .inputs = kernel.inputs});
  EventKernel canonical{kernel.precision, columns.symbols, columns.inputs, {}, kernel.outputs};
  DepthFirstCopy order(distinct.instructions());
  for (size_t i = 0; i < canonical.outputs.size(); ++i) {
    canonical.outputs[i].name = Format("out{}", i);
    canonical.outputs[i].value = order.Copy(merged[kernel.outputs[i].value]);
  }
  if (last_parameter) order.Copy(*last_parameter);
  canonical.instructions = order.Take();
  for (size_t i = 0; i < canonical.inputs.size(); ++i) {
    canonical.inputs[i].name = Format("in{}", i);
    DropDenseStrides(canonical.inputs[i]);
  }
  for (SymbolId symbol = 0; symbol < canonical.symbols.size(); ++symbol) {
    const bool counts_events = canonical.EventCount().AsSymbol() == symbol;
    canonical.symbols[symbol] = counts_events ? "events" : Format("s{}", symbol);
  }
  Check(canonical);
  return canonical;
}

std::string CanonicalBytes(const EventKernel& canonical) {
  Words words = {static_cast<uint64_t>(canonical.precision), canonical.inputs.size(),
                 canonical.instructions.size(), canonical.outputs.size()};
  const bool has_several_symbols = canonical.symbols.size() > 1;
  if (has_several_symbols) words.insert(words.begin(), UINT64_MAX);  // No precision has this code.
  for (const Input& input : canonical.inputs) {
    words.push_back(static_cast<uint64_t>(input.type.dtype));
    for (const Shape* extents : {&input.type.shape, &input.strides}) {
      words.push_back(extents->size());
      for (const Extent& extent : *extents) AppendExtent(extent, has_several_symbols, words);
    }
  }
  for (const KernelInstruction& instruction : canonical.instructions) {
    std::ranges::copy(Encode(instruction), std::back_inserter(words));
  }
  for (const EventOutput& output : canonical.outputs) {
    words.insert(words.end(), {output.value, static_cast<uint64_t>(output.reduce),
                               output.weights.value_or(UINT32_MAX), output.gradient.size()});
    words.insert(words.end(), output.gradient.begin(), output.gradient.end());
  }
  static_assert(std::endian::native == std::endian::little);
  const std::string_view bytes(reinterpret_cast<const char*>(words.data()),
                               words.size() * sizeof(uint64_t));
  return std::string("kiln event kernel").append(bytes);
}

}  // namespace kiln
