#pragma once

#include <array>
#include <functional>
#include <mutex>
#include <string>
#include <variant>

#include "kiln/cache/cache.h"
#include "kiln/graph/program.h"

namespace kiln {

// From a program to an artifact. The server and a client with no server both use this one way.
class Pipeline {
 public:
  struct Options {
    StoreOptions stores;
    WorkerOptions workers;
    std::shared_ptr<ArtifactStore> shared_store;  // May be null.
    // If empty, a worker is asked, once for each kind of target.
    std::function<std::string(const Target&)> fingerprint;
    Quotas quotas;
  };

  Pipeline(const Options& options, CacheObserver& observer);

  // The first call for a kind of target may wait for a worker. Throws kIncompatible unless `pin` is
  // empty, the fingerprint, or its first parts.
  std::string Fingerprint(const Target& target, const std::string& pin = {});

  // Canonicalizes and hashes a program, to pass to cache().
  CompileJob Prepare(const Program& program, const Target& target, const std::string& pin);

  // Runs a request on a worker, past every cache. Calls `done` once, on any thread.
  using Answer = std::variant<WorkerReply, Error>;
  void Ask(Caller caller, WorkerRequest request, std::function<void(Answer)> done);
  WorkerReply AskAndWait(WorkerRequest request);

  Cache& cache() { return cache_; }
  WorkerPool& pool() { return pool_; }

 private:
  struct Identity {
    std::mutex mutex;
    std::string fingerprint;
  };

  std::function<std::string(const Target&)> identify_;
  std::array<Identity, 2> identities_;  // By Target::Kind.
  WorkerPool pool_;
  Cache cache_;
};

}  // namespace kiln
