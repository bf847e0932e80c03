#include "kiln/proto/graph_proto.h"

#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/context.h"
#include "kiln/graph/substitute.h"
#include "kiln/graph/wire/fuel.h"
#include "kiln/proto/tensor_proto.h"

namespace kiln {
namespace {

// The messages' enums have the same numbers as ours.
template <typename Enum>
Enum FromCode(int code, std::string_view field) {
  const int count = static_cast<int>(WordsFor(Enum{}).size());
  if (code < 0 || code >= count)
    Invalid("{} has the unknown code {}; the codes are 0 to {}", field, code, count - 1);
  return static_cast<Enum>(code);
}

Number ReadNumber(const v1::Number& number) {
  if (number.has_integer()) return int64_t{number.integer()};
  if (number.has_natural()) return uint64_t{number.natural()};
  if (!number.has_real()) Invalid("a number has no value");
  return number.real();
}

Pads ReadPads(const Shape& extents) {
  if (extents.size() % 2 != 0) Invalid("pads has an odd number of extents");
  Pads pads;
  for (size_t i = 0; i < extents.size(); i += 2) pads.emplace_back(extents[i], extents[i + 1]);
  return pads;
}

AttributeSpec ReadAttributes(const v1::Attributes& from, size_t symbol_count) {
  AttributeSpec to;
  if (from.has_fold_kind()) to.kind = FromCode<FoldKind>(from.fold_kind(), "fold_kind");
  if (from.has_scan_kind()) to.kind = FromCode<ScanKind>(from.scan_kind(), "scan_kind");
  if (from.has_scatter_kind()) to.kind = FromCode<ScatterKind>(from.scatter_kind(), "scatter_kind");
  if (from.has_fused_kind()) to.kind = FromCode<FusedKind>(from.fused_kind(), "fused_kind");
  if (from.has_role()) to.role = FromCode<ScanRole>(from.role(), "role");
  if (from.has_mode()) to.mode = FromCode<PadMode>(from.mode(), "mode");
  if (from.has_oob()) to.oob = FromCode<OutOfBounds>(from.oob(), "oob");
  if (from.has_emit()) to.emit = FromCode<ScanEmit>(from.emit(), "emit");
  if (from.has_axis()) to.axis = from.axis();
  if (from.has_keepdim()) to.keepdim = from.keepdim();
  if (from.has_reverse()) to.reverse = from.reverse();
  if (from.has_exclusive()) to.exclusive = from.exclusive();
  if (from.has_descending()) to.descending = from.descending();
  if (from.has_step()) to.step = from.step();
  if (from.has_dilation()) to.dilation = from.dilation();
  if (from.has_shift()) to.shift = from.shift();
  if (from.has_diagonal()) to.diagonal = from.diagonal();
  if (from.has_exponent()) to.exponent = from.exponent();
  if (from.has_slot()) to.slot = from.slot();
  if (from.has_index()) to.index = from.index();
  if (from.has_n_xs()) to.n_xs = from.n_xs();
  if (from.has_n_carries()) to.n_carries = from.n_carries();
  if (from.has_n_ys()) to.n_ys = from.n_ys();
  if (from.has_largest()) to.largest = from.largest();
  if (from.has_early_exit()) to.early_exit = from.early_exit();
  if (from.has_axes()) to.axes.emplace(from.axes().axes().begin(), from.axes().axes().end());
  if (from.has_perm()) to.perm.emplace(from.perm().axes().begin(), from.perm().axes().end());
  if (from.has_start()) to.start = FromProto(from.start(), symbol_count);
  if (from.has_length()) to.length = FromProto(from.length(), symbol_count);
  if (from.has_bound()) to.bound = FromProto(from.bound(), symbol_count);
  if (from.has_k()) to.k = FromProto(from.k(), symbol_count);
  if (from.has_value()) to.value = ReadNumber(from.value());
  if (from.has_min()) to.min = ReadNumber(from.min());
  if (from.has_max()) to.max = ReadNumber(from.max());
  if (from.has_pads()) to.pads = ReadPads(FromProto(from.pads().extents(), symbol_count));
  if (from.has_dtype()) to.dtype = FromProto(from.dtype());
  if (from.has_shape()) to.shape = FromProto(from.shape().extents(), symbol_count);
  return to;
}

std::vector<ValueId> Lookup(const google::protobuf::RepeatedField<uint32_t>& numbers,
                            const std::vector<ValueId>& values) {
  std::vector<ValueId> found;
  for (const uint32_t number : numbers) {
    if (number >= values.size()) Invalid("value {} is not an input or an earlier node", number);
    found.push_back(values[number]);
  }
  return found;
}

ValueId ReadNode(const v1::Node& node, const std::vector<ValueId>& values,
                 GraphAssembler& assembler) {
  if (!node.has_tag() && !node.has_op()) Invalid("it has neither a tag nor an op");
  if (node.has_op() && !node.blob().empty()) Invalid("it has a blob, so it needs a tag, not an op");
  const Op op = node.has_tag() ? ParseTag(node.tag()) : ParseOp(node.op());
  const auto add = [&] {
    std::vector<ValueId> operands = Lookup(node.operands(), values);
    const auto spec = ReadAttributes(node.attributes(), assembler.symbols().names().size());
    if (node.has_tag()) return AddFuelNode(assembler, op, std::move(operands), node.blob(), spec);
    return assembler.AddNode(op, std::move(operands), spec);
  };
  const ValueId value = InContext([&] { return NameOf(op); }, add);
  if (!node.name().empty()) assembler.SetName(value, node.name());
  return value;
}

Definitions ReadDefinitions(const v1::Graph& message) {
  Definitions definitions;
  for (const v1::Definition& entry : message.definitions()) {
    const SymbolId symbol = entry.symbol();
    if (std::cmp_greater_equal(symbol, message.symbols_size()) || definitions.contains(symbol) ||
        entry.value_case() == v1::Definition::VALUE_NOT_SET) {
      Invalid("symbol {} is not listed, or has not exactly one definition", symbol);
    }
    definitions[symbol] = ScalarExtent{entry.scalar()};
    if (entry.has_quotient()) {
      definitions[symbol] = Quotient{FromProto(entry.quotient().dividend(), symbol),
                                     FromProto(entry.quotient().divisor(), symbol)};
    }
  }
  return definitions;
}

void WriteDefinitions(const Definitions& definitions, v1::Graph& message) {
  for (const auto& [symbol, definition] : definitions) {
    v1::Definition* entry = message.add_definitions();
    entry->set_symbol(symbol);
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      ToProto(quotient->dividend, entry->mutable_quotient()->mutable_dividend());
      ToProto(quotient->divisor, entry->mutable_quotient()->mutable_divisor());
    } else {
      entry->set_scalar(std::get<ScalarExtent>(definition).slot);
    }
  }
}

LaunchDemands ReadDemands(const v1::LaunchDemands& message, size_t symbol_count) {
  LaunchDemands demands{.scalar_count = message.scalar_count()};
  for (Extent& bound : FromProto(message.non_negative(), symbol_count)) {
    // A client's own words would reach other clients, through the artifact that they share.
    demands.bounds.push_back(
        {std::move(bound), "the extents break a bound that an unused node sets"});
  }
  for (const auto& scalar : message.integer_scalars()) {
    demands.integer_scalars.push_back({scalar.slot(), FromProto(scalar.dtype())});
  }
  return demands;
}

std::string PlaceOf(std::string_view what, const std::string& name, size_t value) {
  return name.empty() ? Format("{} (value {})", what, value) : Format("{} {}", what, Quote(name));
}

void WriteNumber(const Number& number, v1::Number& to) {
  if (const auto* real = std::get_if<double>(&number)) to.set_real(*real);
  if (const auto* integer = std::get_if<int64_t>(&number)) to.set_integer(*integer);
  if (const auto* natural = std::get_if<uint64_t>(&number)) to.set_natural(*natural);
}

void WriteKind(FoldKind kind, v1::Attributes& to) {
  to.set_fold_kind(static_cast<v1::FoldKind>(kind));
}
void WriteKind(ScanKind kind, v1::Attributes& to) {
  to.set_scan_kind(static_cast<v1::ScanKind>(kind));
}
void WriteKind(ScatterKind kind, v1::Attributes& to) {
  to.set_scatter_kind(static_cast<v1::ScatterKind>(kind));
}
void WriteKind(FusedKind kind, v1::Attributes& to) {
  to.set_fused_kind(static_cast<v1::FusedKind>(kind));
}

void WritePads(const Pads& pads, v1::Shape& to) {
  for (const auto& [before, after] : pads) ToProto(Shape{before, after}, to.mutable_extents());
}

void WriteAttributes(const AttributeSpec& from, v1::Attributes& to) {
  if (from.kind) std::visit([&](auto kind) { WriteKind(kind, to); }, *from.kind);
  if (from.role) to.set_role(static_cast<v1::ScanRole>(*from.role));
  if (from.mode) to.set_mode(static_cast<v1::PadMode>(*from.mode));
  if (from.oob) to.set_oob(static_cast<v1::OutOfBounds>(*from.oob));
  if (from.emit) to.set_emit(static_cast<v1::ScanEmit>(*from.emit));
  if (from.axis) to.set_axis(*from.axis);
  if (from.keepdim) to.set_keepdim(*from.keepdim);
  if (from.reverse) to.set_reverse(*from.reverse);
  if (from.exclusive) to.set_exclusive(*from.exclusive);
  if (from.descending) to.set_descending(*from.descending);
  if (from.step) to.set_step(*from.step);
  if (from.dilation) to.set_dilation(*from.dilation);
  if (from.shift) to.set_shift(*from.shift);
  if (from.diagonal) to.set_diagonal(*from.diagonal);
  if (from.exponent) to.set_exponent(*from.exponent);
  if (from.slot) to.set_slot(*from.slot);
  if (from.index) to.set_index(*from.index);
  if (from.n_xs) to.set_n_xs(*from.n_xs);
  if (from.n_carries) to.set_n_carries(*from.n_carries);
  if (from.n_ys) to.set_n_ys(*from.n_ys);
  if (from.largest) to.set_largest(*from.largest);
  if (from.early_exit) to.set_early_exit(*from.early_exit);
  if (from.axes) to.mutable_axes()->mutable_axes()->Add(from.axes->begin(), from.axes->end());
  if (from.perm) to.mutable_perm()->mutable_axes()->Add(from.perm->begin(), from.perm->end());
  if (from.start) ToProto(*from.start, to.mutable_start());
  if (from.length) ToProto(*from.length, to.mutable_length());
  if (from.bound) ToProto(*from.bound, to.mutable_bound());
  if (from.k) ToProto(*from.k, to.mutable_k());
  if (from.value) WriteNumber(*from.value, *to.mutable_value());
  if (from.min) WriteNumber(*from.min, *to.mutable_min());
  if (from.max) WriteNumber(*from.max, *to.mutable_max());
  if (from.pads) WritePads(*from.pads, *to.mutable_pads());
  if (from.dtype) to.set_dtype(ToProto(*from.dtype));
  if (from.shape) ToProto(*from.shape, to.mutable_shape()->mutable_extents());
}

void WriteDemands(const LaunchDemands& demands, v1::LaunchDemands& to) {
  for (const auto& bound : demands.bounds) ToProto(bound.non_negative, to.add_non_negative());
  to.set_scalar_count(demands.scalar_count);
  for (const auto& [slot, dtype] : demands.integer_scalars) {
    auto* scalar = to.add_integer_scalars();
    scalar->set_slot(slot);
    scalar->set_dtype(ToProto(dtype));
  }
}

}  // namespace

Graph FromProto(const v1::Graph& message) {
  GraphAssembler assembler;
  assembler.symbols() = SymbolsFromProto(message.symbols(), ReadDefinitions(message));
  const size_t symbol_count = message.symbols_size();
  for (const v1::Hint& hint : message.hints()) {
    if (hint.symbol() >= symbol_count) {
      Invalid("a hint is for symbol {}, but the graph has {}", hint.symbol(), symbol_count);
    }
    assembler.symbols().Hint(Extent::Symbol(hint.symbol()), hint.size());
  }
  // The message's numbers are not the assembler's, since a wire node may take several nodes.
  std::vector<ValueId> values;
  for (const v1::Input& input : message.inputs()) {
    InContext([&] { return PlaceOf("input", input.name(), values.size()); },
              [&] { values.push_back(assembler.AddInput(FromProto(input, symbol_count))); });
  }
  for (const v1::Node& node : message.nodes()) {
    InContext([&] { return PlaceOf("node", node.name(), values.size()); },
              [&] { values.push_back(ReadNode(node, values, assembler)); });
  }
  const auto outputs =
      InContext([] { return "outputs"; }, [&] { return Lookup(message.outputs(), values); });
  assembler.AddDemands(ReadDemands(message.demands(), symbol_count));
  Graph graph = std::move(assembler).Finish(outputs);
  // A client need not send quotients in their normal form.
  if (graph.definitions.empty()) return graph;
  return FixSymbols(std::move(graph));
}

void ToProto(const Graph& graph, v1::Graph* message) {
  message->mutable_symbols()->Assign(graph.symbols.begin(), graph.symbols.end());
  for (const Input& input : graph.inputs) ToProto(input, message->add_inputs());
  for (const Node& node : graph.nodes) {
    v1::Node* added = message->add_nodes();
    added->set_name(node.name);
    added->set_op(NameOf(node.op));
    added->mutable_operands()->Assign(node.operands.begin(), node.operands.end());
    WriteAttributes(SpecOf(node), *added->mutable_attributes());
  }
  message->mutable_outputs()->Assign(graph.outputs.begin(), graph.outputs.end());
  WriteDemands(graph.demands, *message->mutable_demands());
  WriteDefinitions(graph.definitions, *message);
  for (const auto& [symbol, size] : graph.hints) {
    v1::Hint* hint = message->add_hints();
    hint->set_symbol(symbol);
    hint->set_size(size);
  }
}

}  // namespace kiln
