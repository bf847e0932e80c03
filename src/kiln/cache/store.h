#pragma once

#include <optional>
#include <string>

#include "kiln/base/error.h"
#include "kiln/base/origin.h"
#include "kiln/base/setting.h"
#include "kiln/cache/entry.h"

namespace kiln {

// A lease that is not renewed for this long passes to whoever asks next.
inline constexpr Duration kLeaseLife(5'000);

// What a store throws for trouble with one entry, when the others are fine.
class BadEntry : public Error {
 public:
  explicit BadEntry(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

// Keeps bytes by key, outside this process. Thread-safe. Any value may vanish or be damaged at any
// time, and any call may throw or hang: use a store through a GuardedStore.
class ArtifactStore {
 public:
  virtual ~ArtifactStore() = default;

  virtual Origin origin() const = 0;
  // So far, by all calls. It tells a slow link that moves data from a silent one.
  virtual uint64_t bytes_received() const = 0;

  virtual std::optional<std::string> Get(const Key& key) = 0;
  // Keeps the value that is there already, if any, and returns it.
  virtual std::optional<std::string> Add(const Key& key, const std::string& value) = 0;
  // A reader sees the old value or the new. False if it is too large to keep.
  virtual bool Replace(const Key& key, const std::string& value) = 0;
  // Whether it was there.
  virtual bool Remove(const Key& key) = 0;

  // Takes or renews the right to compile a key. False if another process has it. A fault may grant
  // it twice, which wastes a compile and harms nothing.
  virtual bool Lease(const Key& key) = 0;
  virtual void Release(const Key& key) = 0;
};

}  // namespace kiln
