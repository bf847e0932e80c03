#include "kiln/server/job_builds.h"

#include <algorithm>
#include <sstream>

#include "kiln/runtime/artifact.h"

namespace kiln::server {
namespace {

constexpr size_t kClaimBytes = 16 << 20;  // Some 50,000 jobs.
constexpr size_t kMaxFingerprintBytes = 256;
constexpr int64_t kClaimLifeMs = 3'600'000;
constexpr int kStoreThreads = 4;
// A client does not wait for a slow store, and neither does a queue of them.
constexpr Duration kLongestQueueing(200);

int64_t UnixMs() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<Duration>(now).count();
}

// Other clients will show it to their users.
void CheckFingerprint(const std::string& text) {
  const auto is_visible = [](char c) { return c > ' ' && c <= '~'; };
  if (text.empty() || text.size() > kMaxFingerprintBytes ||
      !std::ranges::all_of(text, is_visible)) {
    Invalid("the claim's {} is not a fingerprint", Quote(text));
  }
}

std::string LongestFingerprint(Pipeline& pipeline) {
  try {
    return pipeline.Fingerprint(Target::Parse("cuda:sm_80"));
  } catch (const Error&) {
    return pipeline.Fingerprint(Target::Host());
  }
}

}  // namespace

JobBuilds::JobBuilds(Pipeline& pipeline, std::shared_ptr<ArtifactStore> shared,
                     Duration store_retry)
    : claims_(kClaimBytes) {
  identity_.set_fingerprint(LongestFingerprint(pipeline));
  identity_.set_artifact_abi(kArtifactAbi);
  identity_.set_started_unix_ms(UnixMs());
  if (!shared) return;
  shared_.emplace(std::move(shared), unobserved_, store_retry);
  runner_.emplace(kStoreThreads);
}

void JobBuilds::Join(const std::string& team, const v1::JoinRequest& request, Done done) {
  if (request.job().empty()) return done(identity_);
  std::optional<Claim> claim;
  if (request.has_claim()) {
    CheckFingerprint(request.claim().fingerprint());
    claim = {request.claim().fingerprint(), request.claim().generation(), UnixMs()};
  }
  const Key job = Sha256(Format("job\n{}\n{}", team, request.job()));
  const std::optional<Claim> held = Remember(job, claim);
  if (!shared_ || (held && !claim)) return done(ResponseWith(held));
  runner_->Post([this, job, held, done = std::move(done), posted = Clock::now()] {
    done(ResponseWith(Clock::now() > posted + kLongestQueueing ? held : Share(job, held)));
  });
}

// Returns the claim that stands.
std::optional<JobBuilds::Claim> JobBuilds::Remember(const Key& job,
                                                    const std::optional<Claim>& claim) {
  const std::scoped_lock lock(mutex_);
  std::optional<Claim> held = claims_.Find(job);
  if (held && UnixMs() - held->renewed_ms > kClaimLifeMs) held.reset();
  if (!claim) return held;
  if (held && claim->generation <= held->generation &&
      (claim->generation < held->generation || claim->fingerprint != held->fingerprint)) {
    return held;
  }
  claims_.Put(job, *claim, claim->fingerprint.size());
  return claim;
}

// Within a generation the store's claim wins, since there the first is decided for all replicas.
std::optional<JobBuilds::Claim> JobBuilds::Share(const Key& job, const std::optional<Claim>& held) {
  const EntryPtr entry = shared_->Find(job);
  std::optional<Claim> stored = Decode(entry);
  if (held &&
      (!stored || held->generation > stored->generation ||
       (held->generation == stored->generation && held->fingerprint == stored->fingerprint &&
        held->renewed_ms - stored->renewed_ms > kClaimLifeMs / 4))) {
    if (entry) shared_->Remove(job);
    const std::string text =
        Format("{} {} {}", held->fingerprint, held->generation, held->renewed_ms);
    stored = Decode(shared_->Publish(MakeEntry(job, text)));
  }
  if (!stored || (held && held->generation > stored->generation)) return held;
  const std::scoped_lock lock(mutex_);
  if (const auto now = claims_.Find(job); now && now->generation > stored->generation) return now;
  claims_.Put(job, *stored, stored->fingerprint.size());
  return stored;
}

// Empty if it has lapsed.
std::optional<JobBuilds::Claim> JobBuilds::Decode(const EntryPtr& entry) {
  Claim claim;
  std::istringstream text(entry ? entry->artifact : "");
  text >> claim.fingerprint >> claim.generation >> claim.renewed_ms;
  return text && UnixMs() - claim.renewed_ms <= kClaimLifeMs ? std::optional(claim) : std::nullopt;
}

v1::JoinResponse JobBuilds::ResponseWith(const std::optional<Claim>& claim) const {
  v1::JoinResponse response = identity_;
  if (claim) {
    response.mutable_job_build()->set_fingerprint(claim->fingerprint);
    response.mutable_job_build()->set_generation(claim->generation);
  }
  return response;
}

}  // namespace kiln::server
