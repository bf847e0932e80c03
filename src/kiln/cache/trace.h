#pragma once

#include <functional>
#include <optional>
#include <string>

#include "kiln/base/error.h"
#include "kiln/base/origin.h"
#include "kiln/cache/entry.h"

// A trace is a framework's account of a model, as bytes that a client wrote under a key of its own
// choice. Nothing here can check one.
namespace kiln {

inline constexpr size_t kMaxTraceBytes = size_t{8} << 20;

inline void CheckTraceSize(size_t bytes) {
  if (bytes > kMaxTraceBytes) {
    Invalid("the trace has {} bytes, past the limit of {} MiB", bytes, kMaxTraceBytes >> 20);
  }
}

struct TraceName {
  Digest owner{};  // Stands for a credential. Nobody else's name leads to the same entry.
  Key key{};

  // What is hashed for a kernel's key begins with a hex digit, so no choice of `key` reaches one.
  Key ToKey() const { return Derive("trace\n"); }
  // Where a holder that gives up tells other processes so.
  Key ToNoteKey() const { return Derive("trace note\n"); }

 private:
  Key Derive(std::string kind) const {
    return Sha256(kind.append(BytesOf(owner)).append(BytesOf(key)));
  }
};

// One turn of a claim. A claimant asks again for as long as it waits, or holds the lease.
struct TraceQuery {
  std::string claimant;  // Random, not empty, and the same at each turn.
  // From the last answer. It changes when a holder gives up, which may be between two turns.
  std::optional<std::string> round;
  bool renews = false;  // It is tracing, and so wants no trace.
  // As in Caller. A holder that leaves in mid-turn has died.
  std::function<bool()> has_left;
};

struct TraceAnswer {
  enum class State : uint8_t {
    kAskAgain,
    kFound,
    kLeased,   // A miss. Others wait while the claimant renews.
    kGoAhead,  // A miss with no lease, since the holder gave up.
  };
  State state = State::kAskAgain;
  std::string round;
  EntryPtr trace;
  Origin origin = Origin::kJoined;
};

}  // namespace kiln
