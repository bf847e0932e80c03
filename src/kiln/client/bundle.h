#pragma once

#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include "kiln/client/client.h"

namespace kiln {

// Kernels in one file, a v1::Bundle, found by their graph and target. Using them takes no compiler.
class Bundle {
 public:
  Bundle() = default;
  // Throws kInvalid for a file that is not a whole bundle, and kIncompatible for another ABI's.
  explicit Bundle(const std::string& path);

  // `graph` is the program's Hash().
  void Add(const Digest& graph, const Target& target, Compiled compiled);
  // For the host, a kernel for an older CPU will do.
  std::optional<Compiled> Find(const Digest& graph, Target target) const;

  void WriteTo(std::ostream& stream) const;

 private:
  std::map<std::pair<std::string, std::string>, Compiled> kernels_;  // By graph and target.
};

}  // namespace kiln
