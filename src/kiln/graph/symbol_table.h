#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kiln/graph/graph.h"

namespace kiln {

// Throws kInvalid unless `name` matches [A-Za-z_][A-Za-z0-9_]*.
void CheckName(std::string_view name, std::string_view what = "name");

// Combines a list that is not empty as a balanced tree, so that one large polynomial is not handled
// again for every entry.
template <typename Combine>
Extent FoldInPairs(Shape parts, Combine combine) {
  for (size_t gap = 1; gap < parts.size(); gap *= 2) {
    for (size_t i = 0; i + gap < parts.size(); i += 2 * gap)
      parts[i] = combine(parts[i], parts[i + gap]);
  }
  return parts[0];
}

// Visits a symbol once for each time that it is a factor.
void ForEachSymbol(const Extent& extent, const auto& visit) {
  for (const Extent::Term& term : extent.terms()) {
    for (const SymbolId symbol : term.symbols) visit(symbol);
  }
}

// Numbers a program's symbols in the order in which they are met. Bad ones throw kInvalid.
class SymbolTable {
 public:
  SymbolTable() = default;
  // Keeps the numbers. A defined symbol is named for its definition, whatever `names` says.
  SymbolTable(std::span<const std::string> names, const Definitions& definitions, Hints hints = {});

  Extent Declare(const std::string& name);
  // Throws kInvalid if no input has declared the symbol.
  Extent Find(const std::string& name) const;
  Extent Scalar(int64_t slot);
  void Hint(const Extent& symbol, int64_t size);
  // Rounds down. The result is in a normal form: (2n + 6) // 4 and (n + 1) // 2 + 1 are one extent.
  Extent Divide(const Extent& dividend, const Extent& divisor);

  const std::vector<std::string>& names() const { return names_; }
  const Definitions& definitions() const { return definitions_; }
  const Hints& hints() const { return hints_; }
  // Whether the extent has a launch scalar or a quotient.
  bool HasDefined(const Extent& extent) const;

 private:
  Extent Intern(const Definition& definition);
  SymbolId Append(const Definition& definition);

  std::vector<std::string> names_;
  std::vector<size_t> sizes_;  // How many symbols spell each.
  std::unordered_map<std::string, SymbolId> ids_;
  Definitions definitions_;
  std::map<Definition, SymbolId> defined_;
  Hints hints_;
};

}  // namespace kiln
