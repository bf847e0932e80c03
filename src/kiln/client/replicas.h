#pragma once

#include <map>
#include <set>

#include "kiln/cache/secret_file.h"
#include "kiln/client/build.h"
#include "kiln/client/link.h"
#include "kiln/client/options.h"
#include "kiln/client/resolver.h"

namespace kiln::client {

// What a replica said of itself.
struct Sighting {
  std::string target;
  std::string build;  // Empty from a release that cannot say.
  bool ready = true;
  int64_t started_ms = 0;
  JobBuild job;  // What it knows of our job.
};

struct Census {
  std::vector<Sighting> sightings;  // Of those whose artifacts we can load.
  std::optional<Error> error;       // Why the most telling of the others is of no use.

  // Whether a ready replica may take requests with this pin.
  bool Serves(const std::string& pin) const;
};

// The replicas behind the names in ClientOptions::server. Thread-safe.
class Replicas {
 public:
  // Throws kInvalid for a bad address or credentials.
  explicit Replicas(const ClientOptions& options);

  // Resolves the names anew. One that cannot be keeps the addresses that it had, and gives the
  // error.
  std::optional<Error> Refresh(Duration patience);
  // Refreshes, and asks every replica at once. It ends after `patience`, or `grace`
  // after the first answer that serves `pin`. One that has not answered is then down, or only late.
  // Until one serves it, a slow link that is moving data gets twice the patience.
  Census Survey(const std::string& pin, Duration patience, Duration grace);
  // Tells the replicas our job's build. Returns the one that stands, which may be another rank's.
  JobBuild Claim(const Census& census, JobBuild claim);
  // Ends surveys, now and later.
  void Stop() { stopping_ = true; }
  bool is_stopped() const { return stopping_; }

  // A link to the best replica for this pin, among those whose target is not in `tried`. A client
  // keeps to one replica until that fails it, so that a rank costs one connection.
  enum class Among : uint8_t { kUp, kAll };
  std::shared_ptr<Link> Pick(const std::string& pin, const std::set<std::string>& tried,
                             Among among = Among::kUp);
  // Others are preferred for a while. Unless it was only busy or slow, it gets a new connection.
  void Demote(const Link& link, ErrorCode why);
  // Closes the connections of a survey, but for the one that Pick gives.
  void KeepOnly(const std::string& pin);
  // Whether it is of a release that has no Join, and may not know all that we send.
  bool IsOlder(const Link& link);

  // Throws kDenied if the link leads to another user's socket.
  Headers HeadersFor(const Link& link);
  // The one that we present now, if any.
  std::string token() { return token_ ? token_->Secret() : ""; }

 private:
  struct Name {
    std::string text;
    std::shared_ptr<grpc::ChannelCredentials> credentials;
    std::shared_future<Resolution> lookup;
  };
  enum class Presence : uint8_t { kDown, kLate, kUp };
  struct Replica {
    Route route;
    uint32_t rank = 0;  // Random, which spreads the clients.
    std::shared_ptr<Link> link;
    std::optional<std::string> build;
    Presence presence = Presence::kUp;
    Clock::time_point demoted_until;
  };
  struct Inquiry;

  void Conclude(Inquiry& inquiry, const std::string& pin, Census& census);
  static std::shared_ptr<Link> LinkTo(Replica& replica);

  const std::string job_;
  const bool insecure_;
  const Duration timeout_;
  const Duration connect_timeout_;
  const std::string client_name_;
  std::optional<SecretFile> token_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::vector<Name> names_;
  std::map<std::string, Replica> replicas_;  // By target.
  std::optional<Clock::time_point> resolved_at_;
};

}  // namespace kiln::client
