#include "kiln/client/replicas.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <list>
#include <random>
#include <sstream>

#include "kiln/graph/program.h"
#include "kiln/rpc/transport.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::client {
namespace {

constexpr const char* kJoin = "/kiln.v1.Compiler/Join";
constexpr Duration kTick(50);
constexpr Duration kLongestTick(800);
constexpr Duration kDemotion(60'000);
// Names are resolved this often, which brings in new replicas.
constexpr Duration kResolvePeriod(300'000);
// Addresses that are known stand if a lookup takes longer.
constexpr Duration kLongestRefresh(500);
constexpr Duration kLongestClaim(1'000);
constexpr Duration kLongestClaims(3'000);

// We run what the socket sends, so another user must not be able to put one there first.
void CheckOwner(const std::string& socket_path) {
  struct stat status{};
  if (stat(socket_path.c_str(), &status) == 0 && status.st_uid != geteuid() && status.st_uid != 0) {
    Fail(ErrorCode::kDenied, "the socket {} belongs to another user; pass --insecure to trust it",
         Quote(socket_path));
  }
}

std::string JoinRequestFor(const std::string& job, const JobBuild& claim = {}) {
  v1::JoinRequest request;
  request.set_job(job);
  if (!claim.build.empty()) {
    request.mutable_claim()->set_fingerprint(claim.build);
    request.mutable_claim()->set_generation(claim.generation);
  }
  return request.SerializeAsString();
}

std::optional<v1::JoinResponse> JoinResponseIn(const Call::News& news) {
  v1::JoinResponse response;
  if (news.replies.size() != 1 || !response.ParseFromString(news.replies[0])) return std::nullopt;
  return response;
}

JobBuild JobBuildIn(const v1::JoinResponse& response) {
  return {response.job_build().fingerprint(), response.job_build().generation()};
}

// A refusal of our credentials or our ABI says more than one more address that is down.
void KeepMostTelling(std::optional<Error>& kept, const Error& error) {
  if (!kept || kept->code() == ErrorCode::kUnavailable) kept = error;
}

}  // namespace

bool Census::Serves(const std::string& pin) const {
  return std::ranges::any_of(sightings, [&](const Sighting& seen) {
    return seen.ready && (seen.build.empty() || Matches(seen.build, pin));
  });
}

struct Replicas::Inquiry {
  Inquiry(const std::shared_ptr<Link>& link, const std::string& request, const Headers& headers,
          const std::shared_ptr<Bell>& bell)
      : link(link),
        join(link, kJoin, request, headers, bell),
        health(link, kHealthCheck, "", {}, bell) {}

  std::shared_ptr<Link> link;
  Call join;
  Call health;
};

Replicas::Replicas(const ClientOptions& options)
    : job_(options.job.empty() ? "" : ToHex(Sha256(options.job))),
      insecure_(options.security.insecure),
      timeout_(options.timeout),
      connect_timeout_(options.connect_timeout),
      client_name_(Format("{:x}{:x}", std::random_device()(), std::random_device()())) {
  std::istringstream names(options.server);
  for (std::string name; std::getline(names, name, ',');) {
    names_.push_back({name, rpc::ClientCredentials(name, options.security)});
  }
  if (!options.security.token_file.empty()) {
    token_.emplace("--token-file", options.security.token_file);
  }
}

std::optional<Error> Replicas::Refresh(Duration patience) {
  std::unique_lock lock(mutex_);
  for (Name& name : names_) {
    if (!name.lookup.valid()) name.lookup = Resolve(name.text);
  }
  const std::vector<Name> names = names_;
  const Clock::time_point start = Clock::now();
  if (!replicas_.empty()) patience = std::min(patience, kLongestRefresh);
  lock.unlock();
  const auto has_ended = [](const Name& name) {
    return name.lookup.wait_for(Duration()) == std::future_status::ready;
  };
  const auto has_addresses = [&](const Name& name) {
    return has_ended(name) && !std::holds_alternative<Error>(name.lookup.get());
  };
  for (const Name& name : names) {
    while (!has_ended(name) && !stopping_ && Clock::now() < start + patience) {
      name.lookup.wait_for(kTick);
      if (std::ranges::any_of(names, has_addresses)) patience = std::min(patience, kLongestRefresh);
    }
  }

  lock.lock();
  resolved_at_ = start;
  std::optional<Error> error;
  for (Name& name : names_) {
    if (!name.lookup.valid()) continue;  // Another thread has used it.
    if (!has_ended(name)) {
      error.emplace(ErrorCode::kUnavailable,
                    Format("the server {} is unavailable: the lookup of its name gets no answer",
                           Quote(name.text)));
      continue;
    }
    const Resolution resolution = std::exchange(name.lookup, {}).get();
    if (const Error* failure = std::get_if<Error>(&resolution)) {
      error = *failure;
      continue;
    }
    const auto& targets = std::get<std::vector<std::string>>(resolution);
    std::erase_if(replicas_, [&](const auto& entry) {
      return entry.second.route.name == name.text && !std::ranges::count(targets, entry.first);
    });
    for (const std::string& target : targets) {
      replicas_.try_emplace(target,
                            Replica{{name.text, target, name.credentials}, std::random_device()()});
    }
  }
  return error;
}

Census Replicas::Survey(const std::string& pin, Duration patience, Duration grace) {
  patience = std::min(patience, timeout_);
  Clock::time_point deadline = Clock::now() + patience;
  Census census{.error = Refresh(patience)};
  std::vector<std::shared_ptr<Link>> links;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [target, replica] : replicas_) links.push_back(LinkTo(replica));
  }
  deadline = std::max(deadline, Clock::now() + patience / 2);

  const auto bell = std::make_shared<Bell>();
  std::list<Inquiry> inquiries;
  for (const auto& link : links) {
    try {
      inquiries.emplace_back(link, JoinRequestFor(job_), HeadersFor(*link), bell);
    } catch (const Error& error) {
      KeepMostTelling(census.error, error);
    }
  }
  // Answers ring the bell. Looking ever less often spares a machine that is crowded with ranks.
  for (Duration tick = kTick; !inquiries.empty(); tick = std::min(2 * tick, kLongestTick)) {
    bell->Wait(std::min(tick, std::chrono::ceil<Duration>(deadline - Clock::now())));
    const Clock::time_point now = Clock::now();
    const bool may_extend = now < deadline + patience && !census.Serves(pin);
    inquiries.remove_if([&](Inquiry& inquiry) {
      const bool is_moving = now < inquiry.link->last_heard() + patience / 2;
      const bool over = stopping_ || (now > deadline && !(may_extend && is_moving));
      if (!over && !(inquiry.join.has_ended() && inquiry.health.has_ended())) return false;
      Conclude(inquiry, pin, census);
      return true;
    });
    if (census.Serves(pin)) deadline = std::min(deadline, Clock::now() + grace);
  }
  return census;
}

void Replicas::Conclude(Inquiry& inquiry, const std::string& pin, Census& census) {
  const Link& link = *inquiry.link;
  const Call::News join = inquiry.join.Look();
  const std::vector<std::string> health = inquiry.health.Look().replies;
  const std::optional<v1::JoinResponse> response = JoinResponseIn(join);
  const grpc::Status status = join.status.value_or(rpc::Unavailable("it does not answer"));

  Sighting seen{.target = link.route().target, .ready = health.empty() || health[0] == kServing};
  std::optional<Error> error;
  if (response && response->artifact_abi() != kArtifactAbi) {
    error = link.ErrorFrom({grpc::StatusCode::FAILED_PRECONDITION,
                            Format("the client loads artifact ABI {}, but this server makes ABI {}",
                                   kArtifactAbi, response->artifact_abi())});
  } else if (response) {
    seen.build = response->fingerprint();
    seen.started_ms = response->started_unix_ms();
    seen.job = JobBuildIn(*response);
  } else if (status.error_code() != grpc::StatusCode::UNIMPLEMENTED) {
    error = link.ErrorFrom(status.ok() ? rpc::Unavailable("its answer is damaged") : status);
  }

  // It may be no more than slower than the others, so it keeps its connection.
  const bool is_late = error && !join.status && census.Serves(pin);
  if (is_late) {
    Demote(link, ErrorCode::kBusy);
  } else if (error) {
    KeepMostTelling(census.error, *error);
    // A handshake that is still in the server's queue keeps its place.
    const bool is_queued = !join.status && !link.was_reached() && link.age() < connect_timeout_;
    Demote(link, is_queued ? ErrorCode::kBusy : error->code());
  } else {
    census.sightings.push_back(seen);
    if (!seen.ready) Demote(link, ErrorCode::kBusy);
    if (!seen.build.empty() && !Matches(seen.build, pin)) Demote(link, ErrorCode::kIncompatible);
  }
  const std::scoped_lock lock(mutex_);
  if (const auto found = replicas_.find(seen.target); found != replicas_.end()) {
    found->second.presence = is_late ? Presence::kLate : error ? Presence::kDown : Presence::kUp;
    if (!error) found->second.build = seen.build;
  }
}

// Every rank goes through the replicas in one order, and carries on what each answers. So ranks
// that claim at the same moment agree, even if they see different replicas.
JobBuild Replicas::Claim(const Census& census, JobBuild claim) {
  std::vector<Sighting> order = census.sightings;
  std::erase_if(order, [](const Sighting& seen) { return seen.build.empty(); });
  std::ranges::sort(order, {}, [](const Sighting& s) { return std::tie(s.started_ms, s.target); });
  const Clock::time_point end = Clock::now() + kLongestClaims;
  const auto bell = std::make_shared<Bell>();
  for (const Sighting& seen : order) {
    std::unique_lock lock(mutex_);
    const auto found = replicas_.find(seen.target);
    if (found == replicas_.end()) continue;
    const std::shared_ptr<Link> link = LinkTo(found->second);
    lock.unlock();

    Call call(link, kJoin, JoinRequestFor(job_, claim), HeadersFor(*link), bell);
    const Clock::time_point deadline = std::min(end, Clock::now() + kLongestClaim);
    while (!call.has_ended() && !stopping_ && Clock::now() < deadline) bell->Wait(kTick);
    const std::optional<v1::JoinResponse> response = JoinResponseIn(call.Look());
    if (response && !claim.Supersedes(JobBuildIn(*response))) claim = JobBuildIn(*response);
  }
  return claim;
}

std::shared_ptr<Link> Replicas::Pick(const std::string& pin, const std::set<std::string>& tried,
                                     Among among) {
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(mutex_);
  if (!resolved_at_ || now > *resolved_at_ + kResolvePeriod) {
    lock.unlock();
    Refresh(kLongestRefresh);
    lock.lock();
  }
  const auto merit = [&](const Replica& replica) {
    // Among the demoted, the first was quickest in its survey, or failed longest ago. Whole seconds
    // leave ties for the rank to spread.
    const auto demotion =
        std::chrono::ceil<std::chrono::seconds>(std::max(replica.demoted_until, now) - now);
    return std::tuple(replica.presence, -demotion, replica.rank);
  };
  Replica* best = nullptr;
  for (auto& [target, replica] : replicas_) {
    if (tried.contains(target) || (replica.presence == Presence::kDown && among == Among::kUp))
      continue;
    const std::string& build = replica.build.value_or("");
    if (!build.empty() && !Matches(build, pin)) continue;
    if (best == nullptr || merit(replica) > merit(*best)) best = &replica;
  }
  return best != nullptr ? LinkTo(*best) : nullptr;
}

void Replicas::Demote(const Link& link, ErrorCode why) {
  const std::scoped_lock lock(mutex_);
  const auto found = replicas_.find(link.route().target);
  if (found == replicas_.end()) return;
  Replica& replica = found->second;
  replica.demoted_until = Clock::now() + kDemotion;
  // A new channel has no backoff to wait out, and a load balancer may take it to another replica.
  if (why != ErrorCode::kBusy && replica.link.get() == &link) {
    replica.link = std::make_shared<Link>(replica.route);
  }
}

void Replicas::KeepOnly(const std::string& pin) {
  const std::shared_ptr<Link> kept = Pick(pin, {});
  const std::scoped_lock lock(mutex_);
  for (auto& [target, replica] : replicas_) {
    if (replica.link != kept) replica.link.reset();
  }
}

bool Replicas::IsOlder(const Link& link) {
  const auto build = [&] {
    const std::scoped_lock lock(mutex_);
    const auto found = replicas_.find(link.route().target);
    return found != replicas_.end() ? found->second.build : std::nullopt;
  };
  if (!build()) Survey("", kLongestClaim, kLongestClaim);
  return build() == "";
}

Headers Replicas::HeadersFor(const Link& link) {
  const std::optional<std::string> path = rpc::SocketPath(link.route().name);
  if (path && !insecure_ && !link.is_connected()) {
    CheckOwner(*path);
  }
  Headers headers{{rpc::kClientHeader, client_name_}};
  if (token_) {
    headers.emplace_back(rpc::kAuthorizationHeader, std::string(rpc::kBearer) + token_->Secret());
  }
  return headers;
}

std::shared_ptr<Link> Replicas::LinkTo(Replica& replica) {
  if (!replica.link) replica.link = std::make_shared<Link>(replica.route);
  return replica.link;
}

}  // namespace kiln::client
