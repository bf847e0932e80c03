#include "kiln/graph/symbol_table.h"

#include <algorithm>

#include "kiln/base/error.h"

namespace kiln {
namespace {

bool IsLetter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool IsLetterOrDigit(char c) { return IsLetter(c) || (c >= '0' && c <= '9'); }

}  // namespace

void CheckName(std::string_view name, std::string_view what) {
  if (name.empty() || !IsLetter(name[0]) || !std::ranges::all_of(name, IsLetterOrDigit)) {
    Invalid("the {} {} does not match [A-Za-z_][A-Za-z0-9_]*", what, Quote(name));
  }
}

Extent SymbolTable::Declare(const std::string& name) {
  CheckName(name, "symbol");
  const auto [entry, is_new] = ids_.try_emplace(name, names_.size());
  if (is_new) names_.push_back(name);
  return Extent::Symbol(entry->second);
}

Extent SymbolTable::Find(const std::string& name) const {
  const auto entry = ids_.find(name);
  if (entry != ids_.end()) return Extent::Symbol(entry->second);
  CheckName(name, "symbol");
  Invalid("the symbol {} appears in no input's shape, so nothing binds it", Quote(name));
}

}  // namespace kiln
