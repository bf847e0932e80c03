#pragma once

#include "kiln/client/node_cache.h"
#include "kiln/client/replicas.h"

namespace kiln::client {

// Keeps a job to one build. Its first rank chooses the newest and tells every replica, from which
// other nodes learn it. The ranks of a node learn it from a note. A client with no job id is a job
// by itself, and one with a pin keeps to that. Thread-safe.
class Job {
 public:
  Job(const ClientOptions& options, Replicas& replicas, NodeCache& node, Warn warn);

  // Empty until it has one.
  std::string build() const;
  // What to ask the service for.
  std::string PinFor(const Target& target) const;

  // Finds the job's build, if it has none. Returns why the service cannot be reached, if so.
  std::optional<Error> Settle(Duration patience);
  // The build that the service last gave to any job on this node, or empty.
  std::string LastBuildOnNode();
  // For a job that has none, and has been given a kernel of this build.
  void Adopt(const std::string& build);

  enum class Fate : uint8_t {
    kStays,     // Its build is served, or no other is.
    kOrphaned,  // Only other builds are, but its own may come back.
    kMoved,
  };
  // After `lost` failed it, moves the job on once it has been orphaned for `patience`.
  Fate Reconsider(const std::string& lost, const Census& census, const Target& target,
                  Duration patience);
  void NoteServed();

  // Replicas forget, and new ones never knew. So call this now and then, in the background.
  void Renew();
  bool is_named() const { return is_named_; }

 private:
  JobBuild current() const;
  std::optional<JobBuild> ReadNote(Duration max_age);
  bool AwaitNote();
  JobBuild Publish(const Census& census, JobBuild claim);
  void Follow(const JobBuild& next);

  const ClientOptions& options_;
  const bool is_named_;
  Replicas& replicas_;
  NodeCache& node_;
  const Warn warn_;
  const Key note_key_;
  const Key last_build_key_;
  std::mutex settling_;
  mutable std::mutex mutex_;
  JobBuild current_;
  std::optional<Error> unreachable_;  // This and the next are under `settling_`.
  Clock::time_point unreachable_at_;
  std::optional<Clock::time_point> orphaned_since_;
  Clock::time_point renew_at_;
};

}  // namespace kiln::client
