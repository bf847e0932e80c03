#pragma once

#include <cstring>

#include "kiln/base/error.h"
#include "kiln/cache/lru.h"
#include "kiln/cache/task_runner.h"

namespace kiln {

// Refuses for a minute a graph that beat the compiler, so that it cannot hold every worker.
// Thread-safe.
class Quarantine {
 public:
  // Only the graph's own failures count, never the machine's.
  void Note(const Digest& key, const Error& error) {
    if (error.code() != ErrorCode::kInternal) return;
    refusals_.Put(key, {error, Clock::now() + std::chrono::minutes(1)}, std::strlen(error.what()));
  }

  std::optional<Error> Find(const Digest& key) {
    const std::optional<Refusal> refusal = refusals_.Find(key);
    if (!refusal || Clock::now() > refusal->until) return std::nullopt;
    return refusal->error;
  }

  void Lift(const Digest& key) { refusals_.Remove(key); }

 private:
  struct Refusal {
    Error error;
    Clock::time_point until;
  };

  Lru<Refusal> refusals_{1 << 20};
};

}  // namespace kiln
