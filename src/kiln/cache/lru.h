#pragma once

#include <cstring>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "kiln/graph/program.h"

namespace kiln {

struct DigestHash {
  size_t operator()(const Digest& digest) const noexcept {
    size_t prefix = 0;
    std::memcpy(&prefix, digest.data(), sizeof prefix);
    return prefix;
  }
};

// A map that drops what was used least recently to stay within a size. Thread-safe.
template <typename Value>
class Lru {
 public:
  explicit Lru(size_t max_bytes) : max_bytes_(max_bytes) {}

  std::optional<Value> Find(const Digest& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return std::nullopt;
    items_.splice(items_.begin(), items_, found->second);
    return found->second->value;
  }

  // `value_bytes` is what the value holds on the heap.
  void Put(const Digest& key, Value value, size_t value_bytes) {
    const size_t bytes = value_bytes + sizeof(Item) + kBookkeepingBytes;
    if (bytes > max_bytes_) return;
    const std::scoped_lock lock(mutex_);
    if (const auto old = index_.find(key); old != index_.end()) Erase(old->second);
    while (bytes_ + bytes > max_bytes_) Erase(std::prev(items_.end()));
    items_.push_front({key, std::move(value), bytes});
    index_.emplace(key, items_.begin());
    bytes_ += bytes;
  }

  // Whether it was there.
  bool Remove(const Digest& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return false;
    Erase(found->second);
    return true;
  }

  // Whether any was there.
  template <typename Predicate>
  bool RemoveIf(const Predicate& matches) {
    const std::scoped_lock lock(mutex_);
    const size_t before = items_.size();
    for (auto item = items_.begin(); item != items_.end();) {
      matches(item->value) ? Erase(item++) : void(++item);
    }
    return items_.size() < before;
  }

  size_t bytes() const {
    const std::scoped_lock lock(mutex_);
    return bytes_;
  }

 private:
  static constexpr size_t kBookkeepingBytes = 128;  // List links, the index's node and malloc's.

  struct Item {
    Digest key;
    Value value;
    size_t bytes;
  };
  using Position = std::list<Item>::iterator;

  void Erase(Position item) {
    bytes_ -= item->bytes;
    index_.erase(item->key);
    items_.erase(item);
  }

  const size_t max_bytes_;
  mutable std::mutex mutex_;
  size_t bytes_ = 0;
  std::list<Item> items_;  // Most recently used first.
  std::unordered_map<Digest, Position, DigestHash> index_;
};

}  // namespace kiln
