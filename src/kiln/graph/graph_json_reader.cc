#include <charconv>
#include <nlohmann/json.hpp>
#include <type_traits>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/context.h"
#include "kiln/graph/graph_json.h"
#include "kiln/graph/json_fields.h"
#include "kiln/graph/size_limits.h"
#include "kiln/graph/wire/fuel.h"

namespace kiln {
namespace {

using namespace json_fields;

std::string DecodeHex(std::string_view hex) {
  if (hex.size() % 2 != 0) Invalid("it has an odd number of hex digits");
  std::string bytes;
  for (size_t at = 0; at < hex.size(); at += 2) {
    uint8_t byte = 0;
    const char* end = hex.data() + at + 2;
    if (std::from_chars(end - 2, end, byte, 16).ptr != end) {
      Invalid("{} at digit {} is not hex", Quote(hex.substr(at, 2)), at);
    }
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// Reads one key of an object, and names the key in any error but its absence.
template <typename Reader>
decltype(auto) ReadField(const Json& object, std::string_view key, const Reader& read) {
  const Json& field = Field(object, key);
  return InContext([&] { return key; }, [&]() -> decltype(auto) { return read(field); });
}

[[noreturn]] void UnknownKey(const std::string& key, Op op) {
  std::string known;
  for (const std::string_view name : NamesIn(Describe(op).required | Describe(op).optional))
    known += Format(", {}", name);
  Invalid("unknown key {}; {} takes {}", Quote(key), NameOf(op),
          known.empty() ? "no attributes" : known.substr(2));
}

class AttributeReader {
 public:
  AttributeReader(Op op, const SymbolScope& symbols) : op_(op), symbols_(symbols) {}

  AttributeSpec Read(const Json& json, bool is_wire) const {
    AttributeSpec spec;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      if (key == "name" || key == "inputs" || key == "op") continue;
      if (is_wire && (key == "tag" || key == "blob")) continue;
      const std::optional<Attribute> attribute = FindAttribute(key);
      if (!attribute || !(is_wire || Describe(op_).Has(*attribute))) UnknownKey(key, op_);
      InContext([&] { return key; }, [&] { ReadAttribute(value, *attribute, spec); });
    }
    return spec;
  }

 private:
  void ReadAttribute(const Json& json, Attribute wanted, AttributeSpec& spec) const {
    ForEachField(spec, [&](Attribute attribute, auto& field) {
      if (attribute == wanted) ReadInto(json, field.emplace());
    });
  }

  static void ReadInto(const Json& json, bool& flag) { flag = ReadFlag(json); }
  static void ReadInto(const Json& json, int64_t& integer) { integer = ReadInteger(json); }
  static void ReadInto(const Json& json, Number& number) { number = ReadNumber(json); }
  void ReadInto(const Json& json, Extent& extent) const { extent = ReadExtent(json, symbols_); }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  static void ReadInto(const Json& json, Enum& word) {
    word = ParseWord<Enum>(ReadString(json));
  }

  void ReadInto(const Json& json, OpKind& kind) const {
    kind = AnyKindOf(op_);
    std::visit([&](auto& word) { ReadInto(json, word); }, kind);
  }

  void ReadInto(const Json& json, std::pair<Extent, Extent>& pad) const {
    const Shape pair = ReadShape(json, symbols_);
    if (pair.size() != 2) Invalid("expected [before, after], not {} entries", pair.size());
    pad = {pair[0], pair[1]};
  }

  template <typename T>
  void ReadInto(const Json& json, std::vector<T>& list) const {
    for (const Json& entry : ReadList(json)) ReadInto(entry, list.emplace_back());
  }

  Op op_;
  const SymbolScope& symbols_;
};

class GraphReader {
 public:
  Graph Read(const Json& document) && {
    CheckKeys(document, {"inputs", "nodes", "outputs", "hints"});
    const auto inputs = ReadField(document, "inputs", ReadList);
    const auto nodes = ReadField(document, "nodes", ReadList);
    if (nodes.size() > kMaxNodes) Invalid("the graph has more than {} nodes", kMaxNodes);
    for (size_t i = 0; i < inputs.size(); ++i) {
      InContext([&] { return PlaceOf("input", inputs[i], i); },
                [&] { assembler_.AddInput(ReadInput(inputs[i], assembler_.symbols())); });
    }
    if (document.contains("hints")) {
      ReadField(document, "hints", [&](const Json& hints) { ReadHints(hints); });
    }
    for (size_t i = 0; i < nodes.size(); ++i) {
      op_.reset();
      const auto place = [&] {
        return PlaceOf("node", nodes[i], i) + (op_ ? Format(" ({})", NameOf(*op_)) : "");
      };
      InContext(place, [&] { ReadNode(nodes[i]); });
    }
    const auto outputs =
        ReadField(document, "outputs", [&](const Json& json) { return ReadOutputs(json); });
    return std::move(assembler_).Finish(outputs);
  }

 private:
  void ReadNode(const Json& json) {
    const std::string& name = ReadField(json, "name", ReadString);
    const bool is_wire = json.contains("tag");
    if (is_wire && json.contains("op")) Invalid("it has both 'op' and 'tag'");
    op_ = is_wire ? ParseTag(ReadField(json, "tag", ReadString))
                  : ParseOp(ReadField(json, "op", ReadString));
    std::vector<ValueId> operands;
    if (json.contains("inputs")) {
      operands = ReadField(json, "inputs", [&](const Json& list) { return ReadValues(list); });
    }
    const AttributeSpec spec = AttributeReader(*op_, symbols_).Read(json, is_wire);
    ValueId value = 0;
    if (is_wire) {
      const std::string blob =
          ReadField(json, "blob", [](const Json& hex) { return DecodeHex(ReadString(hex)); });
      value = AddFuelNode(assembler_, *op_, std::move(operands), blob, spec);
    } else {
      value = assembler_.AddNode(*op_, std::move(operands), spec);
    }
    // The parser keeps -2^63 as an integer, so this double is a lower number that was rounded.
    const Number rounded = -0x1p63;
    if (assembler_.TypeOf(value).dtype == kI64 &&
        (spec.value == rounded || spec.min == rounded || spec.max == rounded)) {
      Invalid("a value is below the range of i64");
    }
    assembler_.SetName(value, name);
  }

  void ReadHints(const Json& json) {
    if (!json.is_object()) Invalid(R"(expected an object, such as {{"rows": 4096}})");
    SymbolTable& symbols = assembler_.symbols();
    for (const auto& [name, size] : json.get_ref<const Json::object_t&>()) {
      symbols.Hint(symbols.Find(name), ReadInteger(size));
    }
  }

  std::vector<ValueId> ReadValues(const Json& json) const {
    std::vector<ValueId> values;
    for (const Json& entry : ReadList(json)) {
      const std::string& name = ReadString(entry);
      const std::optional<ValueId> value = assembler_.Find(name);
      if (!value) Invalid("{} is not an input or an earlier node", Quote(name));
      values.push_back(*value);
    }
    return values;
  }

  std::vector<ValueId> ReadOutputs(const Json& json) const {
    std::vector<ValueId> outputs = ReadValues(json);
    std::vector<bool> seen(assembler_.size());
    for (const ValueId output : outputs) {
      if (seen[output]) Invalid("{} is listed twice", Quote(assembler_.At(output).name));
      seen[output] = true;
    }
    return outputs;
  }

  GraphAssembler assembler_;
  std::optional<Op> op_;  // Of the node being read.
  const SymbolScope symbols_{assembler_.symbols()};
};

}  // namespace

Graph ReadGraph(const nlohmann::json& document) { return GraphReader().Read(document); }

AttributeSpec ReadAttributes(const nlohmann::json& node, Op op, const SymbolScope& symbols) {
  return AttributeReader(op, symbols).Read(node, /*is_wire=*/false);
}

}  // namespace kiln
