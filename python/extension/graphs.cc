#include "graphs.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <nlohmann/json.hpp>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/batching.h"
#include "kiln/graph/context.h"
#include "kiln/graph/gradient.h"
#include "kiln/graph/graph_json.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using namespace json_fields;

// Checks a builder's values as they come. Each gives its number and its shape.
class Checker {
 public:
  using Added = std::pair<ValueId, std::string>;

  Added AddInput(std::string_view input) {
    return Describe(graph_.AddInput(ReadInput(ParseDocument(input), graph_.symbols())));
  }

  Added AddNode(std::string_view name, std::vector<ValueId> operands, std::string_view attributes) {
    const Op op = ParseOp(name);
    return Describe(InContext([&] { return name; },
                              [&] {
                                const AttributeSpec spec =
                                    ReadAttributes(ParseDocument(attributes), op, symbols_);
                                return graph_.AddNode(op, std::move(operands), spec);
                              }));
  }

  // Equal extents get the same text.
  std::string Normalize(std::string_view extent) {
    const Extent read = ReadExtent(Json::parse(extent), symbols_);
    return WriteExtent(read, Spellings());
  }

 private:
  std::vector<std::string> Spellings() {
    return SpellSymbols(graph_.symbols().names(), graph_.symbols().definitions());
  }

  Added Describe(ValueId value) {
    return {value, WriteShape(graph_.TypeOf(value).shape, Spellings())};
  }

  GraphAssembler graph_;
  // The input that binds a symbol may come after its first use.
  SymbolScope symbols_{graph_.symbols(), /*declares=*/true};
};

std::string WriteSignature(std::string_view text) {
  const Program program = ParseJson(text);
  const ProgramSignature signature = SignatureOf(program);
  const auto* graph = std::get_if<Graph>(&program);
  const std::vector<std::string> symbols =
      SpellSymbols(signature.symbols, graph != nullptr ? graph->definitions : Definitions{});
  const auto write = [&](std::span<const ProgramSignature::Tensor> tensors) {
    std::vector<std::string> entries;
    for (const auto& [name, type] : tensors) entries.push_back(WriteInput({name, type}, symbols));
    return WriteList(entries);
  };
  return Format("[{}, {}, {}]", write(signature.inputs), write(signature.outputs),
                signature.scalar_count);
}

std::string RegionAsJson(const nb::bytes& region,
                         const std::vector<std::pair<std::string, std::vector<int64_t>>>& inputs) {
  std::vector<TensorType> types;
  types.reserve(inputs.size());
  for (const auto& [dtype, shape] : inputs) {
    types.push_back({ParseWord<DType>(dtype), Shape(shape.begin(), shape.end())});
  }
  return ToJson(ParseRegion({region.c_str(), region.size()}, types));
}

}  // namespace

void BindGraphs(nb::module_& module) {
  nb::class_<Checker>(module, "Checker")
      .def(nb::init())
      .def("add_input", &Checker::AddInput)
      .def("add_node", &Checker::AddNode)
      .def("normalize", &Checker::Normalize);
  module.def("signature", WriteSignature);
  module.def("region_as_json", RegionAsJson);
  module.def("bind_symbols",
             [](std::string_view text, const std::vector<std::vector<int64_t>>& shapes) {
               return ToJson(BindSymbols(ParseJson(text), shapes));
             });
  module.def("vjp", [](std::string_view text, const std::vector<std::string>& wrt, bool saves) {
    const auto [forward, backward] =
        Vjp(ParseJson(text), wrt, saves ? Saving::kCostlyValues : Saving::kNothing);
    return std::pair(ToJson(forward), ToJson(backward));
  });
  module.def("batch", [](std::string_view text, const std::vector<bool>& is_batched) {
    const std::optional<Graph> batched = Batch(ParseJson(text), is_batched);
    return batched ? std::optional(ToJson(*batched)) : std::nullopt;
  });
}

}  // namespace kiln::python
