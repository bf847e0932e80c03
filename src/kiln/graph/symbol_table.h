#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kiln/base/extent.h"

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

// Numbers a program's symbols in the order in which they are met.
class SymbolTable {
 public:
  Extent Declare(const std::string& name);
  // Throws kInvalid if no input has declared the symbol.
  Extent Find(const std::string& name) const;
  const std::vector<std::string>& names() const { return names_; }

 private:
  std::vector<std::string> names_;
  std::unordered_map<std::string, SymbolId> ids_;
};

}  // namespace kiln
