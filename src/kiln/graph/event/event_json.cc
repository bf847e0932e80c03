#include "kiln/graph/event/event_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/context.h"
#include "kiln/graph/json_fields.h"

namespace kiln {
namespace {

using namespace json_fields;
using enum InstructionOp;

template <typename Integer>
Integer ReadAs(const Json& json) {
  const int64_t value = ReadInteger(json);
  if (!std::in_range<Integer>(value)) {
    Invalid("{} is not between {} and {}", value, std::numeric_limits<Integer>::min(),
            std::numeric_limits<Integer>::max());
  }
  return value;
}

std::vector<uint32_t> ReadIndices(const Json& json) {
  std::vector<uint32_t> indices;
  for (const Json& entry : ReadList(json)) indices.push_back(ReadAs<uint32_t>(entry));
  return indices;
}

double ReadReal(const Json& json) { return ToDouble(ReadNumber(json)); }

std::complex<double> ReadComplex(const Json& json) {
  const std::span<const Json> parts = ReadList(json);
  if (parts.size() != 2) Invalid("expected [re, im], not a list of {}", parts.size());
  return {ReadReal(parts[0]), ReadReal(parts[1])};
}

std::vector<std::string_view> SubgroupFnNames() {
  std::vector<std::string_view> names(kSubgroupReduceOps.size());
  std::ranges::transform(kSubgroupReduceOps, names.begin(), &SubgroupReduceInfo::name);
  return names;
}

// Reads an object's fields, and then refuses any others.
class FieldReader {
 public:
  explicit FieldReader(const Json& object) : object_(object) {}

  bool Has(std::string_view key) {
    known_.push_back(key);
    return object_.contains(key);
  }

  template <typename Reader>
  auto Read(std::string_view key, const Reader& read) {
    if (known_.empty() || known_.back() != key) known_.push_back(key);
    const Json& field = Field(object_, key);
    return InContext([&] { return key; }, [&] { return read(field); });
  }

  size_t ReadWord(std::string_view key, std::span<const std::string_view> words) {
    return Read(key, [&](const Json& json) { return FindWord(ReadString(json), words); });
  }

  void Finish() const {
    for (const auto& [key, value] : object_.get_ref<const Json::object_t&>()) {
      InContext([] { return "unknown key"; }, [&] { FindWord(key, known_); });
    }
  }

 private:
  const Json& object_;
  std::vector<std::string_view> known_;
};

KernelInstruction ReadInstruction(const Json& json) {
  FieldReader fields(json);
  const InstructionInfo& info =
      *fields.Read("op", [](const Json& op) { return &InstructionNamed(ReadString(op)); });
  KernelInstruction instruction{.op = info.op};
  if (info.op == kRealConstant) {
    instruction.value = fields.Read("value", ReadReal);
  } else if (info.op == kComplexConstant) {
    instruction.value = fields.Read("value", ReadComplex);
  } else if (info.op == kUnary) {
    instruction.unary = static_cast<UnaryFn>(fields.ReadWord("fn", kUnaryFnNames));
  } else if (info.op == kBinary) {
    instruction.binary = static_cast<BinaryFn>(fields.ReadWord("fn", kBinaryFnNames));
  } else if (info.op == kSubgroupReduce) {
    instruction.subgroup = kSubgroupReduceOps[fields.ReadWord("fn", SubgroupFnNames())].op;
  } else if (!info.functions.empty()) {
    instruction.function =
        fields.Read("fn", [&](const Json& fn) { return info.FunctionNamed(ReadString(fn)); });
  }
  if (instruction.unary == UnaryFn::kPowI) {
    instruction.exponent = fields.Read("exponent", ReadAs<int32_t>);
  }
  for (const auto& [name, member] : info.integers) {
    instruction.*member = fields.Read(name, ReadAs<uint32_t>);
  }
  for (const std::string_view name : info.operands) {
    if (info.variadic) {
      instruction.arguments = fields.Read(name, ReadIndices);
    } else {
      instruction.arguments.push_back(fields.Read(name, ReadAs<uint32_t>));
    }
  }
  fields.Finish();
  return instruction;
}

EventOutput ReadOutput(const Json& json) {
  FieldReader fields(json);
  EventOutput output{fields.Read("name", ReadString), fields.Read("value", ReadAs<uint32_t>)};
  if (fields.Has("reduce")) {
    const std::span<const std::string_view> names = std::span(kEventReduceNames).subspan(1);
    output.reduce = static_cast<EventReduce>(1 + fields.ReadWord("reduce", names));
  }
  if (fields.Has("weights")) output.weights = fields.Read("weights", ReadAs<uint32_t>);
  if (fields.Has("gradient")) {
    output.gradient = fields.Read("gradient", ReadIndices);
    if (output.gradient.empty()) Invalid("'gradient' is empty; leave it out to get the value");
  }
  fields.Finish();
  return output;
}

template <typename Reader>
auto ReadEach(FieldReader& fields, std::string_view key, std::string_view what,
              const Reader& read) {
  std::vector<decltype(read(Json()))> entries;
  for (const Json& entry : fields.Read(key, ReadList)) {
    const auto place = [&] { return PlaceOf(what, entry, entries.size()); };
    entries.push_back(InContext(place, [&] { return read(entry); }));
  }
  return entries;
}

std::string WriteIndices(std::span<const uint32_t> indices) {
  std::vector<std::string> entries;
  for (const uint32_t index : indices) entries.push_back(std::to_string(index));
  return WriteList(entries);
}

std::string WriteInstruction(const KernelInstruction& instruction) {
  const InstructionInfo& info = InfoOf(instruction.op);
  std::string text = Format(R"({{"op": "{}")", info.name);
  const auto add = [&](std::string_view key, const auto& value) {
    text += Format(R"(, "{}": {})", key, value);
  };
  const auto add_fn = [&](std::string_view name) { add("fn", Format(R"("{}")", name)); };
  const std::array parts = {WriteNumber(instruction.value.real()),
                            WriteNumber(instruction.value.imag())};
  if (info.op == kRealConstant) add("value", parts[0]);
  if (info.op == kComplexConstant) add("value", WriteList(parts));
  if (info.op == kUnary) add_fn(kUnaryFnNames[static_cast<size_t>(instruction.unary)]);
  if (info.op == kBinary) add_fn(kBinaryFnNames[static_cast<size_t>(instruction.binary)]);
  if (info.op == kSubgroupReduce) add_fn(InfoOf(instruction.subgroup).name);
  if (!info.functions.empty()) add_fn(NameOf(instruction.function));
  if (instruction.unary == UnaryFn::kPowI) add("exponent", instruction.exponent);
  for (const auto& [name, member] : info.integers) add(name, instruction.*member);
  for (size_t i = 0; i < info.operands.size(); ++i) {
    add(info.operands[i], info.variadic ? WriteIndices(instruction.arguments)
                                        : std::to_string(instruction.arguments[i]));
  }
  return text + '}';
}

std::string WriteOutput(const EventOutput& output) {
  std::string text = Format(R"({{"name": "{}", "value": {})", output.name, output.value);
  if (output.reduce != EventReduce::kNone) {
    text += Format(R"(, "reduce": "{}")", kEventReduceNames[static_cast<size_t>(output.reduce)]);
  }
  if (output.weights) text += Format(R"(, "weights": {})", *output.weights);
  if (!output.gradient.empty()) text += R"(, "gradient": )" + WriteIndices(output.gradient);
  return text + '}';
}

template <typename Entry, typename Writer>
std::string WriteEach(const std::vector<Entry>& entries, const Writer& write) {
  std::vector<std::string> lines(entries.size());
  std::ranges::transform(entries, lines.begin(), write);
  return WriteLines(lines);
}

}  // namespace

EventKernel ReadEventKernel(const Json& document) {
  CheckKeys(document, {"precision", "inputs", "instructions", "outputs"});
  FieldReader fields(document);
  EventKernel kernel;
  if (fields.Has("precision")) {
    constexpr std::array kNames = {NameOf(kF64), NameOf(kF32)};
    kernel.precision = *ParseDType(kNames[fields.ReadWord("precision", kNames)]);
  }
  SymbolTable symbols;
  kernel.inputs = ReadEach(fields, "inputs", "input",
                           [&](const Json& json) { return ReadInput(json, symbols); });
  kernel.symbols = symbols.names();
  kernel.instructions = ReadEach(fields, "instructions", "instruction", ReadInstruction);
  kernel.outputs = ReadEach(fields, "outputs", "output", ReadOutput);
  Check(kernel);
  return kernel;
}

std::string ToJson(const EventKernel& kernel) {
  const auto write_input = [&](const Input& input) {
    return WriteInput(input, SpellSymbols(kernel.symbols));
  };
  return Format(R"({{
  "precision": "{}",
  "inputs": {},
  "instructions": {},
  "outputs": {}
}}
)",
                NameOf(kernel.precision), WriteEach(kernel.inputs, write_input),
                WriteEach(kernel.instructions, WriteInstruction),
                WriteEach(kernel.outputs, WriteOutput));
}

}  // namespace kiln
