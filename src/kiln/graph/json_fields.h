#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/graph/graph.h"
#include "kiln/graph/symbol_table.h"

// What the JSON forms of tensor graphs and event kernels share. Readers throw kInvalid.
namespace kiln::json_fields {

using Json = nlohmann::json;

// Strict JSON: a repeated key is an error. A UTF-8 byte-order mark is skipped.
Json ParseDocument(std::string_view text);

// Requires an object with no other key.
void CheckKeys(const Json& object, std::initializer_list<std::string_view> keys);
const Json& Field(const Json& object, std::string_view key);
// Such as "node 'y'", or "node 3" if the entry has no usable name.
std::string PlaceOf(std::string_view what, const Json& entry, size_t position);

std::span<const Json> ReadList(const Json& json);
const std::string& ReadString(const Json& json);
bool ReadFlag(const Json& json);
int64_t ReadInteger(const Json& json);
Number ReadNumber(const Json& json);

struct SymbolScope {
  SymbolTable& table;
  bool declares = false;  // Whether a new name is a new symbol, or a mistake.
};
// A bare integer may be negative: the caller knows whether that has a meaning.
Extent ReadExtent(const Json& json, const SymbolScope& scope);
Shape ReadShape(const Json& json, const SymbolScope& scope);
Input ReadInput(const Json& json, SymbolTable& symbols);

// Names need no escaping, so writers give text. It is laid out to be read, an entry to a line.
std::string WriteNumber(const Number& number);
// The text of each symbol, which the functions below take as `symbols`.
std::vector<std::string> SpellSymbols(std::span<const std::string> names,
                                      const Definitions& definitions = {});
std::string WriteExtent(const Extent& extent, std::span<const std::string> symbols);
std::string WriteShape(const Shape& shape, std::span<const std::string> symbols);
std::string WriteInput(const Input& input, std::span<const std::string> symbols);
std::string WriteList(std::span<const std::string> entries);
std::string WriteLines(std::span<const std::string> entries);

}  // namespace kiln::json_fields
