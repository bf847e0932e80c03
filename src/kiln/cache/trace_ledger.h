#pragma once

#include <vector>

#include "kiln/cache/guarded_store.h"

namespace kiln {

// What one owner has in one store, oldest first. It is an entry of that store, so replicas share it
// and it outlives them. What it does not list is not served, so losing it hides nothing from a
// quota or a purge.
class TraceLedger {
 public:
  static Key KeyOf(const Digest& owner);

  // Empty if the store has none.
  TraceLedger(GuardedStore& store, const Digest& owner);

  std::vector<Key> keys() const;

  // Lists an entry that is about to be written, and removes the oldest until all fit in `quota`.
  // False if it may not be written. A process calls it on one thread at a time.
  static bool Admit(GuardedStore& store, const Digest& owner, const Entry& entry, uint64_t quota);

 private:
  struct Row {
    Key key;
    uint32_t bytes;
  };

  std::vector<Row> rows_;
};

}  // namespace kiln
