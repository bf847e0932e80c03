#pragma once

#include <algorithm>
#include <variant>
#include <vector>

#include "kiln/cache/guarded_store.h"

namespace kiln {

// The caches that held what was purged. It is an error if one could not be reached.
using Purged = std::variant<std::vector<Origin>, Error>;

class PurgeTally {
 public:
  void RemoveFrom(GuardedStore& store, const Key& key) {
    const std::optional<bool> removed = store.Remove(key, GuardedStore::Manner::kInsist);
    if (!removed) {
      error_.emplace(
          ErrorCode::kUnavailable,
          Format("the {} store is failing, and may still hold the key", NameOf(store.origin())));
    }
    if (removed.value_or(false)) Note(store.origin());
  }

  void Note(Origin held) {
    if (std::ranges::count(held_, held) == 0) held_.push_back(held);
  }

  void Add(const Purged& other) {
    if (const Error* error = std::get_if<Error>(&other)) {
      error_ = *error;
    } else {
      for (const Origin held : std::get<std::vector<Origin>>(other)) Note(held);
    }
  }

  Purged result() const { return error_ ? Purged(*error_) : Purged(held_); }

 private:
  std::vector<Origin> held_;
  std::optional<Error> error_;
};

}  // namespace kiln
