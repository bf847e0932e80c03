#pragma once

#include <memory>
#include <string>

#include "kiln/base/target.h"
#include "kiln/graph/program.h"

namespace kiln {

using Key = Digest;

// All that shapes an artifact. The one option that does, the inputs' strides, is in the graph.
struct KeyParts {
  Digest graph{};
  Target target;
  std::string fingerprint;

  Key ToKey() const;
};

// From hex, as commands and logs show a key. Throws kInvalid.
Key ParseKey(std::string_view hex);

// An artifact as the caches hold it.
struct Entry {
  Key key{};
  Digest digest{};  // Of the artifact.
  std::string artifact;
};
using EntryPtr = std::shared_ptr<const Entry>;

EntryPtr MakeEntry(const Key& key, std::string artifact);

// The artifact behind a checksum that binds it to its key.
std::string Encode(const Entry& entry);
// Null if the bytes are damaged, or were written for another key.
EntryPtr Decode(const Key& key, std::string bytes);

inline std::string_view BytesOf(const Digest& digest) {
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

}  // namespace kiln
