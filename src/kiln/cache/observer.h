#pragma once

#include <string>
#include <string_view>

#include "kiln/base/error.h"
#include "kiln/base/origin.h"
#include "kiln/cache/entry.h"

namespace kiln {

// Hears what a cache does, for logs and metrics. Calls come from any thread.
class CacheObserver {
 public:
  virtual ~CacheObserver() = default;

  // `error` is null if the compile succeeded.
  virtual void OnCompile(const KeyParts& /*parts*/, const std::string& /*team*/, double /*seconds*/,
                         const Error* /*error*/) {}
  virtual void OnStoreCall(Origin /*store*/, double /*seconds*/) {}
  virtual void OnStoreError(Origin /*store*/, const std::string& /*message*/) {}
  // `reason` is "died", "stalled", "timeout", "memory" or "recycled".
  virtual void OnWorkerRestart(std::string_view /*reason*/) {}
};

}  // namespace kiln
