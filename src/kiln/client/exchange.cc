#include "kiln/client/exchange.h"

#include <algorithm>
#include <list>

#include "kiln/client/backoff.h"
#include "kiln/client/source.h"
#include "kiln/rpc/transport.h"
#include "kiln/rpc/wire.h"

namespace kiln::client {
namespace {

// Answers ring the bell. This is only for judging the wait, and each waiting rank pays for it.
constexpr Duration kTick(330);
// Another replica is asked too after each such time with no answer.
constexpr Duration kHedgeAfter(4'000);
constexpr int64_t kMaxAttempts = 3;
constexpr Duration kWorryingSilence(2'000);
constexpr Duration kShortestSurvey(1'500);
constexpr Duration kSurveyGrace(100);

struct Attempt {
  Attempt(const std::shared_ptr<Link>& link, Errand::Request request,
          const std::shared_ptr<Bell>& bell)
      : link(link),
        take(std::move(request.take)),
        call(link, request.method, request.bytes, request.headers, bell, request.replies),
        watchdog(link, request.bytes.size(), bell) {}

  std::shared_ptr<Link> link;
  decltype(Errand::Request::take) take;
  Call call;
  Watchdog watchdog;
  std::optional<Error> trouble;  // With a part of a reply.
};

Error Unserved(const Census& census, const std::string& pin) {
  std::set<std::string> builds;
  for (const Sighting& seen : census.sightings) builds.insert(seen.build);
  return {ErrorCode::kIncompatible,
          Format("no replica that answers has the compiler {}; they have {}", Quote(pin),
                 Join(std::vector(builds.begin(), builds.end())))};
}

class Driver {
 public:
  Driver(Errand& errand, Replicas& replicas, const std::string& pin, const ClientOptions& options,
         const OnWait& on_wait)
      : errand_(errand), replicas_(replicas), pin_(pin), options_(options), on_wait_(on_wait) {}

  std::optional<Failure> Run() {
    while (errand_.left() > 0) {
      StartAttempts();
      if (!attempts_.empty()) {
        bell_->Wait(std::min(kTick, options_.timeout));
        TendAttempts();
      } else if (!IsFinal()) {
        if (!PrepareRound()) return Failure{*error_, census_};
      }
      if (errand_.left() == 0) break;
      if (IsFinal()) return Failure{*error_, {}};
      if (Clock::now() > deadline()) return Failure{TimedOut(), {}};
      if (on_wait_) on_wait_(IsHealthy());
    }
    return std::nullopt;
  }

 private:
  // One replica's file of tokens may be stale or spoilt, so a denial waits for a survey to bear it
  // out.
  bool IsFinal() const {
    if (!error_ || IsTransient(*error_)) return false;
    return error_->code() != ErrorCode::kDenied || (surveyed_ && census_.sightings.empty());
  }

  bool IsHealthy() const {
    return !failing_since_ &&
           (attempts_.empty() || attempts_.front().watchdog.silence() < kWorryingSilence);
  }

  Clock::duration failing_for() const {
    return failing_since_ ? Clock::now() - *failing_since_ : Clock::duration();
  }

  Error TimedOut() const {
    if (attempts_.empty() && error_) return *error_;
    return {
        ErrorCode::kUnavailable,
        Format("the server {} failed: Deadline of {} s passed with no answer (--timeout)",
               Quote(options_.server), std::chrono::duration<double>(options_.timeout).count())};
  }

  void StartAttempts() {
    // After a failure, a survey spares us the replicas that are stalled too.
    if (attempts_.empty() && failing_since_ && !surveyed_) return;
    // Many replicas that each fail slowly must not add up.
    if (failures_ >= kMaxAttempts && failing_for() > options_.connect_timeout + kLongestSilence)
      return;
    const int64_t wanted = std::min(kMaxAttempts, 1 + (Clock::now() - answered_at_) / kHedgeAfter);
    while (std::ssize(attempts_) < wanted) {
      const bool trusts_survey = attempts_.empty() && errand_.needs_credentials();
      const auto among = trusts_survey ? Replicas::Among::kUp : Replicas::Among::kAll;
      const std::shared_ptr<Link> link = replicas_.Pick(pin_, tried_, among);
      if (!link) return;
      tried_.insert(link->route().target);
      try {
        Headers headers = replicas_.HeadersFor(*link);
        Errand::Request request = errand_.NextRequest();
        request.headers.insert(request.headers.end(), headers.begin(), headers.end());
        attempts_.emplace_back(link, std::move(request), bell_);
      } catch (const Error& error) {
        error_ = error;
        return;
      }
    }
  }

  void TendAttempts() {
    for (auto attempt = attempts_.begin(); attempt != attempts_.end() && !IsFinal();) {
      const size_t before = errand_.left();
      const std::optional<Error> error = Tend(*attempt);
      if (errand_.left() < before) {
        answered_at_ = Clock::now();
        failing_since_.reset();
        failures_ = 0;
        backoff_ = {};
      }
      if (errand_.left() == 0) {
        for (auto slow = attempts_.begin(); slow != attempt; ++slow) {
          // A connection that may be dead must not cost the next request its silence again.
          const bool is_silent = slow->watchdog.silence() > kWorryingSilence;
          replicas_.Demote(*slow->link, is_silent ? ErrorCode::kUnavailable : ErrorCode::kBusy);
        }
        return;
      }
      if (error) NoteFailure(*attempt, *error);
      attempt = error ? attempts_.erase(attempt) : std::next(attempt);
    }
  }

  // Returns why the attempt is over, if it is.
  std::optional<Error> Tend(Attempt& attempt) {
    const Link& link = *attempt.link;
    const Call::News news = attempt.call.Look();
    for (const std::string& reply : news.replies) {
      if (std::optional<Error> trouble = attempt.take(link, reply)) attempt.trouble = trouble;
    }
    if (errand_.left() == 0) return std::nullopt;
    if (news.status && !news.status->ok()) return Verdict(replicas_, link, *news.status);
    if (news.status) {
      return attempt.trouble.value_or(link.ErrorFrom(rpc::Unavailable("it left out an answer")));
    }
    if (!attempt.watchdog.IsBroken()) return std::nullopt;
    return link.ErrorFrom(rpc::Unavailable("the connection is silent"));
  }

  void NoteFailure(const Attempt& attempt, const Error& error) {
    error_ = error;
    if (IsFinal()) return;
    ++failures_;
    replicas_.Demote(*attempt.link, error.code());
    if (error.code() == ErrorCode::kBusy && errand_.waits_for_room()) {
      busy_ = error;
      failing_since_.reset();
    } else if (&attempt == &attempts_.front() && !failing_since_) {
      // The time that a silent upload was given counts.
      const Clock::duration overdue = attempt.watchdog.silence() - kLongestSilence;
      failing_since_ = Clock::now() - std::max(overdue, Clock::duration());
      surveyed_ = false;
    }
  }

  // Nothing is under way, and nothing is left to try. Returns false to give up.
  bool PrepareRound() {
    if (busy_) {  // A full queue is waited out until the timeout.
      error_ = std::exchange(busy_, {});
      failing_since_.reset();
      tried_.clear();
      backoff_.Pause(Backoff::kLongestForQueue, deadline());
      return true;
    }
    if (!failing_since_) {
      failing_since_ = Clock::now();
      surveyed_ = false;
    }
    if (surveyed_) {
      if (failing_for() >= options_.connect_timeout) return false;
      tried_.clear();
      backoff_.Pause(Backoff::kLongestForFailover, deadline());
    }
    if (on_wait_) on_wait_(false);

    const auto left =
        std::chrono::duration_cast<Duration>(options_.connect_timeout - failing_for());
    const Duration patience = std::clamp(left, kShortestSurvey, kLongestSilence);
    census_ = errand_.needs_credentials() ? replicas_.Survey(pin_, patience, kSurveyGrace)
                                          : Census{.error = replicas_.Refresh(patience)};
    surveyed_ = true;
    const auto may_serve = [&](const Sighting& s) {
      return s.build.empty() || Matches(s.build, pin_);
    };
    if (!census_.sightings.empty() && std::ranges::none_of(census_.sightings, may_serve)) {
      error_ = Unserved(census_, pin_);
    } else if (!error_) {
      error_ = census_.sightings.empty() ? census_.error : std::nullopt;
    }
    if (!error_) error_.emplace(ErrorCode::kUnavailable, "no replica of the server can be used");
    return true;
  }

  Clock::time_point deadline() const { return answered_at_ + options_.timeout; }

  Errand& errand_;
  Replicas& replicas_;
  const std::string& pin_;
  const ClientOptions& options_;
  const OnWait& on_wait_;
  const std::shared_ptr<Bell> bell_ = std::make_shared<Bell>();
  std::list<Attempt> attempts_;  // The oldest is first.
  std::set<std::string> tried_;  // In this round.
  std::optional<Error> error_;
  std::optional<Error> busy_;  // If a queue was full in this round.
  Census census_;
  bool surveyed_ = false;  // Since the failures began.
  Clock::time_point answered_at_ = Clock::now();
  std::optional<Clock::time_point> failing_since_;
  int failures_ = 0;  // Since the last answer.
  Backoff backoff_;
};

}  // namespace

std::optional<Failure> Exchange(Errand& errand, Replicas& replicas, const std::string& pin,
                                const ClientOptions& options, const OnWait& on_wait) {
  return Driver(errand, replicas, pin, options, on_wait).Run();
}

Error Verdict(Replicas& replicas, const Link& link, const grpc::Status& status) {
  if (status.error_code() == grpc::StatusCode::INVALID_ARGUMENT &&
      (status.error_message().ends_with(rpc::kNewerClientHint) || replicas.IsOlder(link))) {
    return link.ErrorFrom({grpc::StatusCode::FAILED_PRECONDITION,
                           "it is of an older release, and says: " + status.error_message()});
  }
  return link.ErrorFrom(status);
}

}  // namespace kiln::client
