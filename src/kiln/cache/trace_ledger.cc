#include "kiln/cache/trace_ledger.h"

#include <algorithm>
#include <cstring>
#include <thread>

namespace kiln {
namespace {

// A small entry counts as this much, which keeps a ledger short.
constexpr size_t kLeastBytes = 32 << 10;
constexpr Duration kLongestWait(1'000);
constexpr Duration kLockPoll(2);

bool Lock(GuardedStore& store, const Key& key) {
  const Clock::time_point deadline = Clock::now() + kLongestWait;
  while (true) {
    const std::optional<bool> granted = store.Lease(key);
    if (granted != false || Clock::now() > deadline) return granted.value_or(false);
    std::this_thread::sleep_for(kLockPoll);
  }
}

}  // namespace

Key TraceLedger::KeyOf(const Digest& owner) {
  return Sha256(std::string("trace ledger\n").append(BytesOf(owner)));
}

TraceLedger::TraceLedger(GuardedStore& store, const Digest& owner) {
  const EntryPtr entry = store.Find(KeyOf(owner));
  rows_.resize(entry ? entry->artifact.size() / sizeof(Row) : 0);
  if (!rows_.empty()) std::memcpy(rows_.data(), entry->artifact.data(), rows_.size() * sizeof(Row));
}

std::vector<Key> TraceLedger::keys() const {
  std::vector<Key> keys(rows_.size());
  std::ranges::transform(rows_, keys.begin(), &Row::key);
  return keys;
}

bool TraceLedger::Admit(GuardedStore& store, const Digest& owner, const Entry& entry,
                        uint64_t quota) {
  const Row added{entry.key, static_cast<uint32_t>(std::max(entry.artifact.size(), kLeastBytes))};
  const Key key = KeyOf(owner);
  if (added.bytes > quota || !Lock(store, key)) return false;

  std::vector<Row> rows = TraceLedger(store, owner).rows_;
  std::erase_if(rows, [&](const Row& row) { return row.key == added.key; });
  rows.push_back(added);
  uint64_t total = 0;
  for (const Row& row : rows) total += row.bytes;
  size_t first = 0;
  while (total > quota && store.Remove(rows[first].key).has_value()) total -= rows[first++].bytes;

  const std::string bytes(reinterpret_cast<const char*>(&rows[first]),
                          (rows.size() - first) * sizeof(Row));
  const bool admitted = total <= quota && store.Replace(MakeEntry(key, bytes));
  store.Release(key);
  return admitted;
}

}  // namespace kiln
