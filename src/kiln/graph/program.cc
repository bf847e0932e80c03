#include "kiln/graph/program.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/canonical.h"
#include "kiln/graph/context.h"
#include "kiln/graph/event/event_json.h"
#include "kiln/graph/graph_json.h"
#include "kiln/graph/json_fields.h"
#include "kiln/graph/size_limits.h"
#include "kiln/graph/substitute.h"
#include "kiln/graph/symbol_uses.h"
#include "kiln/graph/wire/region.h"

namespace kiln {
namespace {

// Stops just past the size limit, so that a huge file or endless pipe is refused at once.
std::string ReadBounded(const std::string& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  std::string bytes;
  while (file && !std::feof(file.get()) && !std::ferror(file.get()) &&
         bytes.size() <= kMaxProgramBytes) {
    char block[1 << 14];
    bytes.append(block, std::fread(block, 1, sizeof(block), file.get()));
  }
  if (!file || std::ferror(file.get())) Invalid("cannot read it: {}", std::strerror(errno));
  return bytes;
}

const std::vector<Input>& InputsOf(const Program& program) {
  return std::visit([](const auto& form) -> const auto& { return form.inputs; }, program);
}

const std::vector<std::string>& SymbolsOf(const Program& program) {
  return std::visit([](const auto& form) -> const auto& { return form.symbols; }, program);
}

// A graph with no more than the program's inputs and symbols.
Graph InterfaceOf(const Program& program) {
  Graph interface{.symbols = SymbolsOf(program), .inputs = InputsOf(program)};
  if (const auto* graph = std::get_if<Graph>(&program)) interface.definitions = graph->definitions;
  return interface;
}

std::vector<std::optional<int64_t>> SolveSymbols(const Graph& interface,
                                                 std::span<const std::vector<int64_t>> shapes) {
  const std::vector<Input>& inputs = interface.inputs;
  if (shapes.size() != inputs.size()) {
    Invalid("{} examples are given for {} inputs", shapes.size(), inputs.size());
  }
  std::vector<std::optional<int64_t>> values(interface.symbols.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& declared = inputs[i].type.shape;
    for (size_t axis = 0; axis < std::min(declared.size(), shapes[i].size()); ++axis) {
      const std::optional<SymbolId> symbol = declared[axis].AsSymbol();
      if (!symbol || values[*symbol] || interface.definitions.contains(*symbol)) continue;
      values[*symbol] = shapes[i][axis];
    }
  }
  const Graph fixed = FixSymbols(interface, values);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& declared = inputs[i].type.shape;
    const Shape& bound = fixed.inputs[i].type.shape;
    // Only a launch can check an extent that depends on a scalar.
    const auto fits = [](const Extent& extent, int64_t size) {
      return size >= 0 && extent.AsConstant().value_or(size) == size;
    };
    if (std::ranges::equal(bound, shapes[i], fits)) continue;
    Invalid("input {} has shape {}, but is declared {}{}", Quote(inputs[i].name),
            ToString(Shape(shapes[i].begin(), shapes[i].end())),
            ToString(declared, interface.symbols),
            bound == declared ? "" : ", here " + ToString(bound, fixed.symbols));
  }
  return values;
}

// One more than the highest symbol in `extent`.
size_t SymbolCount(const Extent& extent) {
  size_t count = 0;
  for (const Extent::Term& term : extent.terms())
    count = std::max(count, term.symbols.back() + size_t{1});
  return count;
}

}  // namespace

Program ParseJson(std::string_view text) {
  const nlohmann::json document = json_fields::ParseDocument(text);
  if (document.contains("instructions")) return ReadEventKernel(document);
  return ReadGraph(document);
}

Graph ParseRegion(std::string_view bytes, std::span<const TensorType> input_types) {
  std::vector<std::string> symbols;
  for (const TensorType& type : input_types) {
    for (const Extent& extent : type.shape) {
      while (symbols.size() < SymbolCount(extent)) symbols.push_back(Format("s{}", symbols.size()));
    }
  }
  return DecodeRegion(bytes, input_types, symbols);
}

Program ReadProgramFile(const std::string& path, const InputTypeLookup& region_input_type) {
  const auto read = [&]() -> Program {
    const std::string bytes = ReadBounded(path);
    if (!path.ends_with(".kgrm")) return ParseJson(bytes);
    std::vector<TensorType> types;
    for (size_t count = RegionInputCount(bytes); types.size() < count;) {
      const std::string name = Format("in{}", types.size());
      if (!region_input_type) Invalid("a region needs a tensor for {}, to take its type", name);
      types.push_back(region_input_type(name));
    }
    return ParseRegion(bytes, types);
  };
  return InContext([&] { return Quote(path); }, read);
}

std::string ToJson(const Program& program) {
  return std::visit([](const auto& form) { return ToJson(form); }, program);
}

Program Canonicalize(const Program& program) {
  return std::visit([](const auto& form) -> Program { return Canonicalize(form); }, program);
}

Program BindSymbols(const Program& program, std::span<const std::vector<int64_t>> input_shapes) {
  const Graph interface = InterfaceOf(program);
  const std::vector<std::optional<int64_t>> values = SolveSymbols(interface, input_shapes);
  if (const auto* graph = std::get_if<Graph>(&program)) return FixSymbols(*graph, values);
  Graph fixed = FixSymbols(interface, values);
  EventKernel kernel = std::get<EventKernel>(program);
  kernel.symbols = std::move(fixed.symbols);
  kernel.inputs = std::move(fixed.inputs);
  Check(kernel);
  return kernel;
}

Extent AddStrideSymbol(Program& program) {
  auto& symbols = std::visit([](auto& form) -> auto& { return form.symbols; }, program);
  std::string name = Format("stride{}", symbols.size());
  while (std::ranges::count(symbols, name) != 0) name += '_';
  symbols.push_back(std::move(name));
  return Extent::Symbol(symbols.size() - 1);
}

Program WithStrides(Program program, std::span<const Shape> input_strides) {
  auto& inputs = std::visit([](auto& form) -> auto& { return form.inputs; }, program);
  if (input_strides.empty()) return program;
  if (input_strides.size() != inputs.size()) {
    Invalid("strides are given for {} inputs, not {}", input_strides.size(), inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& strides = inputs[i].strides = input_strides[i];
    if (!strides.empty() && strides.size() != inputs[i].type.shape.size()) {
      Invalid("input {} has rank {}, but {} strides", Quote(inputs[i].name),
              inputs[i].type.shape.size(), strides.size());
    }
    for (const Extent& stride : strides) {
      if (SymbolCount(stride) <= SymbolsOf(program).size()) continue;
      Invalid("a stride of input {} uses a symbol that no input has", Quote(inputs[i].name));
    }
    DropDenseStrides(inputs[i]);
  }
  CheckSymbolsAreBound(InterfaceOf(program));
  return program;
}

ProgramSignature SignatureOf(const Program& program) {
  ProgramSignature signature{.symbols = SymbolsOf(program)};
  for (const Input& input : InputsOf(program)) signature.inputs.push_back({input.name, input.type});
  signature.scalar_count =
      std::visit([](const auto& form) { return form.demands.scalar_count; }, program);
  if (const auto* kernel = std::get_if<EventKernel>(&program)) {
    for (const EventOutput& output : kernel->outputs) {
      signature.outputs.push_back({output.name, kernel->TypeOf(output)});
    }
    return signature;
  }
  const auto& graph = std::get<Graph>(program);
  for (const ValueId output : graph.outputs) {
    signature.outputs.push_back({graph.NameOf(output), graph.TypeOf(output)});
  }
  return signature;
}

}  // namespace kiln
