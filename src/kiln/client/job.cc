#include "kiln/client/job.h"

#include <algorithm>
#include <random>
#include <sstream>
#include <thread>

namespace kiln::client {
namespace {

constexpr Duration kRenewPeriod(300'000);
constexpr Duration kRenewRetry(30'000);
// An older note may be from an earlier job with the same id.
constexpr Duration kNoteLife = 3 * kRenewPeriod;
constexpr Duration kNotePoll(10);
constexpr Duration kLongestNoteWait(3'000);
// How long slow replicas are waited for once one has answered. They may know the job's build.
constexpr Duration kGraceWithId(2'000);
constexpr Duration kGraceWithoutId(250);

// The build that arrived last among those that are ready, or else among all. Empty if there is
// none.
template <typename Filter>
std::string NewestBuild(const Census& census, const Filter& is_suitable) {
  struct Standing {
    bool ready = false;
    int64_t arrived = INT64_MAX;
  };
  std::map<std::string, Standing> builds;
  for (const Sighting& seen : census.sightings) {
    if (seen.build.empty() || !is_suitable(seen)) continue;
    Standing& standing = builds[seen.build];
    standing = {standing.ready || seen.ready, std::min(standing.arrived, seen.started_ms)};
  }
  const auto merit = [](const auto& entry) {
    const bool has_nvrtc = CompilesFor(entry.first, {Target::Kind::kCuda});
    return std::tuple(entry.second.ready, has_nvrtc, entry.second.arrived);
  };
  return builds.empty() ? "" : std::ranges::max_element(builds, {}, merit)->first;
}

// The latest generation, as the oldest replica has it.
JobBuild KnownTo(const Census& census) {
  const auto merit = [](const Sighting& seen) {
    return std::tuple(!seen.job.build.empty(), seen.job.generation, -seen.started_ms);
  };
  return census.sightings.empty() ? JobBuild() : std::ranges::max(census.sightings, {}, merit).job;
}

}  // namespace

Job::Job(const ClientOptions& options, Replicas& replicas, NodeCache& node, Warn warn)
    : options_(options),
      is_named_(!options.job.empty() && options.fingerprint.empty()),
      replicas_(replicas),
      node_(node),
      warn_(std::move(warn)),
      note_key_(node.KeyOf("job " + options.job)),
      last_build_key_(node.KeyOf("last build " + options.fingerprint)) {
  if (options.job.empty() && options.fingerprint.empty()) current_.build = options.build;
}

JobBuild Job::current() const {
  const std::scoped_lock lock(mutex_);
  return current_;
}

std::string Job::build() const { return current().build; }

std::string Job::PinFor(const Target& target) const {
  const std::string pin = client::PinFor(build(), target);
  return !pin.empty() && Matches(pin, options_.fingerprint) ? pin : options_.fingerprint;
}

std::optional<Error> Job::Settle(Duration patience) {
  const Clock::time_point start = Clock::now();
  const std::scoped_lock settling(settling_);
  if (!build().empty()) return std::nullopt;
  if (unreachable_at_ > start) return unreachable_;  // Another thread has just found out.
  if (is_named_ && AwaitNote()) return std::nullopt;

  const Census census =
      replicas_.Survey(options_.fingerprint, patience, is_named_ ? kGraceWithId : kGraceWithoutId);
  JobBuild choice = is_named_ ? KnownTo(census) : JobBuild();
  if (choice.build.empty()) {
    choice.build = NewestBuild(
        census, [&](const Sighting& seen) { return Matches(seen.build, options_.fingerprint); });
  }
  if (!choice.build.empty()) {
    Follow(Publish(census, choice));
    replicas_.KeepOnly(PinFor(Target()));
  }
  if (is_named_) node_.Release(note_key_);
  if (!census.sightings.empty()) return std::nullopt;
  unreachable_at_ = Clock::now();
  return unreachable_ = census.error;
}

// One rank of a node asks the replicas, and the others read its note. False for that one.
bool Job::AwaitNote() {
  const Clock::time_point deadline = Clock::now() + (unreachable_ ? Duration() : kLongestNoteWait);
  for (bool leased = false;;) {
    if (const std::optional<JobBuild> noted = ReadNote(kNoteLife)) {
      if (leased) node_.Release(note_key_);
      Follow(*noted);
      return true;
    }
    if (leased || Clock::now() > deadline) return false;
    leased = node_.Lease(note_key_);
    if (!leased) std::this_thread::sleep_for(kNotePoll);
  }
}

std::optional<JobBuild> Job::ReadNote(Duration max_age) {
  const std::optional<NodeCache::Note> note = node_.Read(note_key_);
  JobBuild noted;
  if (!note || note->age > max_age ||
      !(std::istringstream(note->text) >> noted.generation >> noted.build)) {
    return std::nullopt;
  }
  return noted;
}

std::string Job::LastBuildOnNode() {
  const std::optional<NodeCache::Note> note = node_.Read(last_build_key_);
  return note ? note->text : "";
}

// Returns the build that stands. One that is not served is not published, so that it lapses.
JobBuild Job::Publish(const Census& census, JobBuild claim) {
  const auto has_it = [&](const Sighting& seen) { return Matches(seen.build, claim.build); };
  if (std::ranges::none_of(census.sightings, has_it)) return claim;
  if (is_named_) {
    claim = replicas_.Claim(census, claim);
    node_.Write(note_key_, Format("{} {}", claim.generation, claim.build));
  }
  if (!options_.always_ask && LastBuildOnNode() != claim.build) {
    node_.Write(last_build_key_, claim.build);
  }
  return claim;
}

void Job::Follow(const JobBuild& next) {
  std::unique_lock lock(mutex_);
  if (current_.Supersedes(next)) return;
  const std::string before = std::exchange(current_, next).build;
  std::random_device random;
  renew_at_ = Clock::now() + kRenewPeriod / 2 + Duration(random() % (kRenewPeriod.count() / 2));
  if (before == next.build) return;
  orphaned_since_.reset();
  lock.unlock();
  if (Matches(next.build, before)) return;
  warn_(Format("build {} {}", next.generation, next.build),
        Format("the compiler {} no longer serves this job, which moves on to {}; kernels from now "
               "on may round differently",
               before, next.build));
}

void Job::Adopt(const std::string& build) {
  const std::scoped_lock lock(mutex_);
  if (current_.build.empty()) current_.build = build;
}

Job::Fate Job::Reconsider(const std::string& lost, const Census& census, const Target& target,
                          Duration patience) {
  if (!options_.fingerprint.empty() || lost.empty()) return Fate::kStays;
  const JobBuild known = is_named_ ? KnownTo(census) : JobBuild();
  if (!known.build.empty() && known.build != lost && !current().Supersedes(known)) {
    Follow(Publish(census, known));
  }
  const JobBuild ours = current();
  if (ours.build != lost) return Fate::kMoved;

  const std::string pin = client::PinFor(lost, target);
  const auto can_serve = [&](const Sighting& s) { return s.ready && CompilesFor(s.build, target); };
  const auto is_ours = [&](const Sighting& s) { return can_serve(s) && Matches(s.build, pin); };
  const std::string successor = NewestBuild(census, can_serve);
  {
    const std::scoped_lock lock(mutex_);
    if (successor.empty() || std::ranges::any_of(census.sightings, is_ours)) {
      orphaned_since_.reset();
      return Fate::kStays;
    }
    if (!orphaned_since_) orphaned_since_ = Clock::now();
    if (Clock::now() < *orphaned_since_ + patience) return Fate::kOrphaned;
  }
  Follow(Publish(census, {successor, ours.generation + 1}));
  return Fate::kMoved;
}

void Job::NoteServed() {
  const std::scoped_lock lock(mutex_);
  orphaned_since_.reset();
}

void Job::Renew() {
  {
    const std::scoped_lock lock(mutex_);
    if (!is_named_ || current_.build.empty() || Clock::now() < renew_at_) return;
    renew_at_ = Clock::now() + kRenewRetry;
  }
  if (const std::optional<JobBuild> noted = ReadNote(kRenewPeriod / 2)) return Follow(*noted);
  const Census census = replicas_.Survey("", kLongestSilence, kGraceWithId);
  if (census.sightings.empty()) return;
  const JobBuild known = KnownTo(census);
  Follow(Publish(census, current().Supersedes(known) ? current() : known));
  replicas_.KeepOnly(PinFor(Target()));
}

}  // namespace kiln::client
