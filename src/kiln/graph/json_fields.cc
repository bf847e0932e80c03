#include "kiln/graph/json_fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/context.h"
#include "kiln/graph/size_limits.h"

namespace kiln::json_fields {
namespace {

// Builds the document from the parser's events, which the library's own builder would do without
// noticing a repeated key, a deep nest or an integer that a double cannot hold.
class DocumentBuilder {
 public:
  explicit DocumentBuilder(Json& document) : slot_(&document) {}

  bool null() { return Put(nullptr); }
  bool boolean(bool value) { return Put(value); }
  bool number_integer(int64_t value) { return Put(value); }
  bool number_unsigned(uint64_t value) { return Put(value); }
  bool string(std::string& value) { return Put(value); }
  bool binary(Json::binary_t&) { return false; }
  bool start_object(size_t) { return Open(Json::value_t::object); }
  bool start_array(size_t) { return Open(Json::value_t::array); }
  bool end_object() { return Close(); }
  bool end_array() { return Close(); }

  bool number_float(double value, const std::string& text) {
    if (std::abs(value) < 0x1p53 || std::abs(value) > 0x1p64) return Put(value);
    long double exact = 0;  // Holds every 64-bit integer.
    std::from_chars(text.data(), text.data() + text.size(), exact);
    if (std::trunc(exact) != exact || exact < -0x1p63L || exact >= 0x1p64L) return Put(value);
    return exact < 0 ? Put(static_cast<int64_t>(exact)) : Put(static_cast<uint64_t>(exact));
  }

  bool key(std::string& name) {
    const auto [entry, is_new] = open_.back()->get_ref<Json::object_t&>().try_emplace(name);
    if (!is_new) Invalid("the key {} appears twice in {}", Quote(name), Where());
    slot_ = &entry->second;
    return true;
  }

  bool parse_error(size_t, const std::string& last_read, const Json::exception& error) {
    // Without the library's prefix, and without the raw text that it last read.
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    // Python writes NaN and Infinity bare, and the parser stops at their first letter.
    const bool is_special = last_read.ends_with('N') || last_read.ends_with('I');
    Invalid("not valid JSON: {}{}",
            message.substr(0, std::min<size_t>(message.find("; last"), 200)),
            is_special ? R"(; write "nan", "inf" or "-inf" in quotes, and null for None)" : "");
  }

 private:
  std::string Where() const {
    const auto name = open_.back()->find("name");
    if (name == open_.back()->end() || !name->is_string()) return "one object";
    return "the entry named " + Quote(ReadString(*name));
  }

  bool Put(Json value) {
    // Refused here, since parsing 16 MiB of tiny entries takes seconds and hundreds of MiB.
    if (!open_.empty() && open_.back()->is_array() && open_.back()->size() == kMaxNodes) {
      Invalid("a list has more than the limit of {} nodes or entries", kMaxNodes);
    }
    if (!open_.empty() && open_.back()->is_array()) slot_ = &open_.back()->emplace_back();
    *slot_ = std::move(value);
    return true;
  }

  bool Open(Json::value_t type) {
    if (open_.size() == kMaxJsonDepth) Invalid("the JSON nests over {} deep", kMaxJsonDepth);
    Put(type);
    open_.push_back(slot_);
    return true;
  }

  bool Close() {
    open_.pop_back();
    return true;
  }

  Json* slot_;
  std::vector<Json*> open_;
};

[[noreturn]] void WrongType(const Json& json, std::string_view wanted) {
  if (json.is_structured()) Invalid("expected {}, not an {}", wanted, json.type_name());
  if (json.is_string()) Invalid("expected {}, not the string {}", wanted, Quote(ReadString(json)));
  Invalid("expected {}, not {}", wanted, json.dump());
}

// Recurses no deeper than kMaxJsonDepth allows.
Extent ReadFormula(const Json& json, const SymbolScope& scope) {
  if (json.is_string()) {
    const std::string& name = ReadString(json);
    return scope.declares ? scope.table.Declare(name) : scope.table.Find(name);
  }
  if (json.is_number_integer()) return Extent(0) + ReadInteger(json);
  if (!json.is_object() || json.size() != 1) {
    WrongType(json, R"(an integer, a symbol, or an object with "add", "mul", "div" or "scalar")");
  }
  CheckKeys(json, {"add", "mul", "div", "scalar"});
  if (json.contains("scalar")) return scope.table.Scalar(ReadInteger(json.front()));
  Shape parts;
  for (const Json& part : ReadList(json.front())) parts.push_back(ReadFormula(part, scope));
  if (json.contains("div")) {
    if (parts.size() != 2) Invalid("expected [dividend, divisor], not {} entries", parts.size());
    return scope.table.Divide(parts[0], parts[1]);
  }
  const bool adds = json.contains("add");
  parts.insert(parts.begin(), adds ? 0 : 1);
  if (adds) return FoldInPairs(std::move(parts), std::plus());
  return FoldInPairs(std::move(parts), std::multiplies());
}

std::string WriteOperation(std::string_view key, std::span<const std::string> parts) {
  return parts.size() == 1 ? parts[0] : Format(R"({{"{}": {}}})", key, WriteList(parts));
}

}  // namespace

Json ParseDocument(std::string_view text) {
  if (text.size() > kMaxProgramBytes) {
    Invalid("the graph is larger than the limit of {} MiB", kMaxProgramBytes >> 20);
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    Invalid("the text is UTF-16; save it as UTF-8");
  }
  if (text.starts_with("KGRM")) Invalid("this is a region, so its file's name must end in .kgrm");
  if (text.starts_with("\x93NUMPY")) Invalid("this is a tensor, not a graph: give it with --input");
  // The parser would take a NUL for the end of the text.
  if (const size_t nul = text.find('\0'); nul != text.npos) {
    Invalid("not valid JSON: byte {} is NUL", nul);
  }
  Json document;
  DocumentBuilder builder(document);
  Json::sax_parse(text, &builder);
  return document;
}

void CheckKeys(const Json& object, std::initializer_list<std::string_view> keys) {
  if (!object.is_object()) WrongType(object, "an object");
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    InContext([] { return "unknown key"; }, [&] { FindWord(key, keys); });
  }
}

const Json& Field(const Json& object, std::string_view key) {
  if (!object.is_object()) WrongType(object, "an object");
  const auto entry = object.find(key);
  if (entry == object.end()) Invalid("the key '{}' is missing", key);
  return *entry;
}

std::string PlaceOf(std::string_view what, const Json& entry, size_t position) {
  const auto name = entry.find("name");
  if (name == entry.end() || !name->is_string()) return Format("{} {}", what, position);
  return Format("{} {}", what, Quote(ReadString(*name)));
}

std::span<const Json> ReadList(const Json& json) {
  if (!json.is_array()) WrongType(json, "a list");
  return json.get_ref<const Json::array_t&>();
}

const std::string& ReadString(const Json& json) {
  if (!json.is_string()) WrongType(json, "a string");
  return json.get_ref<const std::string&>();
}

bool ReadFlag(const Json& json) {
  if (!json.is_boolean()) WrongType(json, "true or false");
  return json.get<bool>();
}

int64_t ReadInteger(const Json& json) {
  if (!json.is_number_integer() ||
      (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)) {
    WrongType(json, "an integer that fits i64");
  }
  return json.get<int64_t>();
}

Number ReadNumber(const Json& json) {
  if (json.is_number_unsigned()) return json.get<uint64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_integer()) {
    // The parser calls an integer signed only if it has a minus sign, so this 0 was written "-0".
    const auto value = json.get<int64_t>();
    return value == 0 ? Number(-0.0) : Number(value);
  }
  if (json == "inf") return std::numeric_limits<double>::infinity();
  if (json == "-inf") return -std::numeric_limits<double>::infinity();
  if (json == "nan") return std::numeric_limits<double>::quiet_NaN();
  WrongType(json, R"(a number, "inf", "-inf" or "nan")");
}

Extent ReadExtent(const Json& json, const SymbolScope& scope) {
  Extent extent = ReadFormula(json, scope);
  if (json.is_object() && extent.AsConstant().value_or(0) < 0) {
    Invalid("an extent comes to {}", extent.constant());
  }
  return extent;
}

Shape ReadShape(const Json& json, const SymbolScope& scope) {
  Shape shape;
  for (const Json& extent : ReadList(json)) shape.push_back(ReadExtent(extent, scope));
  return shape;
}

Input ReadInput(const Json& json, SymbolTable& symbols) {
  CheckKeys(json, {"name", "dtype", "shape"});
  Input input;
  const Json& name = Field(json, "name");
  const Json& dtype = Field(json, "dtype");
  const Json& shape = Field(json, "shape");
  input.name = InContext([] { return "name"; }, [&] { return ReadString(name); });
  CheckName(input.name);
  input.type.dtype =
      InContext([] { return "dtype"; }, [&] { return ParseWord<DType>(ReadString(dtype)); });
  const SymbolScope declare{symbols, /*declares=*/true};
  input.type.shape = InContext([] { return "shape"; }, [&] { return ReadShape(shape, declare); });
  return input;
}

std::string WriteNumber(const Number& number) {
  const auto* real = std::get_if<double>(&number);
  if (real == nullptr) return ToString(number);
  if (std::isnan(*real)) return R"("nan")";
  if (std::isinf(*real)) return *real > 0 ? R"("inf")" : R"("-inf")";
  return Json(*real).dump();
}

std::string WriteExtent(const Extent& extent, std::span<const std::string> symbols) {
  std::vector<std::string> terms;
  for (const Extent::Term& term : extent.terms()) {
    std::vector<std::string> factors;
    if (term.coefficient != 1) factors.push_back(std::to_string(term.coefficient));
    for (const SymbolId symbol : term.symbols) factors.push_back(symbols[symbol]);
    terms.push_back(WriteOperation("mul", factors));
  }
  if (extent.constant() != 0 || terms.empty()) terms.push_back(std::to_string(extent.constant()));
  return WriteOperation("add", terms);
}

std::vector<std::string> SpellSymbols(std::span<const std::string> names,
                                      const Definitions& definitions) {
  std::vector<std::string> spelled;
  for (const std::string& name : names) spelled.push_back('"' + name + '"');
  for (const auto& [symbol, definition] : definitions) {
    if (const auto* quotient = std::get_if<Quotient>(&definition)) {
      spelled[symbol] =
          Format(R"({{"div": {}}})", WriteShape({quotient->dividend, quotient->divisor}, spelled));
    } else {
      spelled[symbol] = Format(R"({{"scalar": {}}})", std::get<ScalarExtent>(definition).slot);
    }
  }
  return spelled;
}

std::string WriteShape(const Shape& shape, std::span<const std::string> symbols) {
  std::vector<std::string> extents;
  for (const Extent& extent : shape) extents.push_back(WriteExtent(extent, symbols));
  return WriteList(extents);
}

std::string WriteInput(const Input& input, std::span<const std::string> symbols) {
  return Format(R"({{"name": "{}", "dtype": "{}", "shape": {}}})", input.name,
                NameOf(input.type.dtype), WriteShape(input.type.shape, symbols));
}

std::string WriteList(std::span<const std::string> entries) {
  return '[' + Join(entries, ", ") + ']';
}

std::string WriteLines(std::span<const std::string> entries) {
  return entries.empty() ? "[]" : "[\n    " + Join(entries, ",\n    ") + "\n  ]";
}

}  // namespace kiln::json_fields
