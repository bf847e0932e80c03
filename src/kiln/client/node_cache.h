#pragma once

#include <set>

#include "kiln/cache/guarded_store.h"
#include "kiln/cache/lru.h"
#include "kiln/client/source.h"

namespace kiln::client {

// Sets what a node keeps of one service apart from others'. The order of addresses does not matter.
std::string ScopeOf(const std::string& server);

// What the processes of a node keep of one service, in the disk cache: the kernels that they were
// served, and notes to each other. These have keys of their own, so a service cannot plant a kernel
// for a program that does not use it. Thread-safe, and nothing here throws or takes long.
class NodeCache : private CacheObserver {
 public:
  NodeCache(const ClientOptions& options, Warn warn);

  bool is_shared() const { return disk_.has_value(); }

  Key KeyOf(const KeyParts& parts) const { return KeyOf(BytesOf(parts.ToKey())); }
  Key KeyOf(std::string_view name) const;

  std::optional<Compiled> Find(const Key& key);
  void Keep(const Key& key, const Compiled& compiled);
  // Whether a compiler on this node has made it.
  bool HasCompiled(const KeyParts& parts);

  struct Note {
    std::string text;
    Duration age;
  };
  std::optional<Note> Read(const Key& key);
  void Write(const Key& key, const std::string& text);

  // Takes or renews the task of fetching a key. False if another process has it.
  bool Lease(const Key& key);
  void Release(const Key& key);

 private:
  void Remember(const Key& key, Compiled compiled);
  void OnStoreError(Origin store, const std::string& message) override;

  const std::string scope_;
  const Warn warn_;
  Lru<Compiled> memory_;
  std::optional<GuardedStore> disk_;
};

// The keys that one request fetches for its node.
class Leases {
 public:
  explicit Leases(NodeCache& node) : node_(node) {}
  ~Leases() { ReleaseAll(); }
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;

  bool Take(const Key& key);
  void Release(const Key& key);
  void ReleaseAll();
  // Renews them. In trouble it lets go, so that ranks do not wait out an outage one after another.
  void OnWait(bool healthy);

 private:
  NodeCache& node_;
  std::set<Key> keys_;
  Clock::time_point renewed_ = Clock::now();
};

}  // namespace kiln::client
