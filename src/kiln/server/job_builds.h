#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "kiln/cache/pipeline/pipeline.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::server {

// Answers Join: remembers which build each job uses, for as long as its clients renew the claim.
// Clients tell every replica that they can name. The shared store tells those behind a load
// balancer. Thread-safe.
class JobBuilds {
 public:
  // `shared` may be null.
  JobBuilds(Pipeline& pipeline, std::shared_ptr<ArtifactStore> shared, Duration store_retry);

  // Never blocks. Calls `done` once, on any thread, unless it throws kInvalid for a bad claim.
  using Done = std::function<void(const v1::JoinResponse&)>;
  void Join(const std::string& team, const v1::JoinRequest& request, Done done);

 private:
  struct Claim {
    std::string fingerprint;
    uint32_t generation = 0;
    int64_t renewed_ms = 0;  // In Unix time.
  };

  std::optional<Claim> Remember(const Key& job, const std::optional<Claim>& claim);
  std::optional<Claim> Share(const Key& job, const std::optional<Claim>& held);
  static std::optional<Claim> Decode(const EntryPtr& entry);
  v1::JoinResponse ResponseWith(const std::optional<Claim>& claim) const;

  v1::JoinResponse identity_;
  std::mutex mutex_;
  Lru<Claim> claims_;
  CacheObserver unobserved_;  // The cache reports the same store's errors.
  std::optional<GuardedStore> shared_;
  std::optional<TaskRunner> runner_;
};

}  // namespace kiln::server
