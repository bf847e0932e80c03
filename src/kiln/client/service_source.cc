#include <thread>

#include "kiln/client/backoff.h"
#include "kiln/client/fallback.h"
#include "kiln/client/job.h"
#include "kiln/client/node_cache.h"
#include "kiln/client/service.h"
#include "kiln/client/source.h"

namespace kiln::client {
namespace {

// How many of a batch's graphs a process leases at once. Each lease is an open file.
constexpr size_t kWindow = 256;
constexpr Duration kLongestPoll(50);
constexpr Duration kProbePeriod(2'000);
// With no job id there is nobody to agree with, so kernels that the node has wait no longer for it.
constexpr Duration kPatienceWithKernels(500);
// A service that looked well while it failed a request is left alone for this long.
constexpr Duration kDistrust(30'000);

class ServiceSource : public Source {
 public:
  ServiceSource(const ClientOptions& options, Warn warn)
      : options_(options),
        warn_(std::move(warn)),
        replicas_(options_),
        node_(options_, warn_),
        job_(options_, replicas_, node_, warn_),
        fallback_(options_, replicas_, job_, warn_) {}

  ~ServiceSource() override {
    replicas_.Stop();
    if (background_) background_->Stop();
  }

  void CompileBatch(std::span<const Program> programs, std::vector<size_t> indexes,
                    const Target& target, const CompileOptions& options,
                    const Client::OnResult& on_result) override {
    Request request{{programs, target, options}, on_result, Leases(node_)};
    const bool keeps = options.cache && !options_.always_ask;
    if (keeps) indexes = HashEach(request, indexes);
    if (job_.build().empty() && !fallback_.outage()) FindBuild(request);
    if (job_.is_named()) TendInBackground();
    if (!keeps) return Obtain(request, std::move(indexes));

    std::erase_if(indexes, [&](size_t index) { return ReportIfKept(request, index); });
    const size_t window = node_.is_shared() ? kWindow : indexes.size();
    for (std::span<const size_t> rest = indexes; !rest.empty();) {
      const size_t count = std::min(window, rest.size());
      FetchOnceForNode(request, rest.first(count));
      rest = rest.subspan(count);
    }
  }

  std::string Explain(const std::string& request, const Target& /*target*/) override {
    return ExplainOnService(request, replicas_, options_);
  }
  void Prestart(const Target& /*target*/) override {}
  void CheckHealth() override { CheckHealthOfService(replicas_, options_); }
  uint64_t fallback_count() const override { return fallback_.count(); }
  std::string build() const override { return job_.build(); }
  Replicas* replicas() override { return &replicas_; }

 private:
  struct Request {
    Order order;
    const Client::OnResult& on_result;
    Leases leases;
    std::map<size_t, Digest> hashes;  // By index. Empty if the node keeps nothing of it.
    Clock::time_point start = Clock::now();
    std::optional<Error> unreachable;  // Why the job could not be given a build.
  };

  // Returns the indexes of the graphs that are valid.
  static std::vector<size_t> HashEach(Request& request, const std::vector<size_t>& indexes) {
    std::vector<size_t> valid;
    for (const size_t index : indexes) {
      try {
        request.hashes.emplace(index, Hash(request.order.programs[index]));
        valid.push_back(index);
      } catch (const Error& error) {
        request.on_result(index, error);
      }
    }
    return valid;
  }

  Key KeyOf(const Request& request, size_t index, const std::string& pin) const {
    return node_.KeyOf({request.hashes.at(index), request.order.target, pin});
  }

  bool ReportIfKept(Request& request, size_t index) {
    if (job_.build().empty()) return false;
    const Key key = KeyOf(request, index, job_.PinFor(request.order.target));
    std::optional<Compiled> kept = node_.Find(key);
    if (!kept) return false;
    request.leases.Release(key);
    request.on_result(index, std::move(*kept));
    return true;
  }

  void FindBuild(Request& request) {
    const bool hurries =
        !request.hashes.empty() && !job_.is_named() && !job_.LastBuildOnNode().empty();
    const std::optional<Error> error =
        job_.Settle(hurries ? kPatienceWithKernels : kLongestSilence);
    if (!hurries) request.unreachable = error;
    if (!error || !IsTransient(*error) || request.hashes.empty()) return;
    StartWithoutService(request, *error);
  }

  // The job has no build, and the service cannot give it one. What the node has need not wait.
  void StartWithoutService(const Request& request, const Error& cause) {
    const Target& target = request.order.target;
    const std::string last = job_.LastBuildOnNode();
    for (const auto& [index, hash] : request.hashes) {
      if (last.empty() || !node_.Find(KeyOf(request, index, PinFor(last, target)))) continue;
      job_.Adopt(last);
      TendInBackground();
      return warn_("kept",
                   Format("using the kernels that this node kept, because {}", cause.what()));
    }
    const std::string local = fallback_.Fingerprint(target);
    for (const auto& [index, hash] : request.hashes) {
      if (!local.empty() && node_.HasCompiled({hash, target, local})) {
        fallback_.Begin({cause, target});
        return TendInBackground();
      }
    }
  }

  // Fetches those that no other process is fetching, and then waits for the rest.
  void FetchOnceForNode(Request& request, std::span<const size_t> indexes) {
    if (!node_.is_shared() || job_.build().empty() || fallback_.outage()) {
      return Obtain(request, {indexes.begin(), indexes.end()});
    }
    const std::string pin = job_.PinFor(request.order.target);
    std::vector<size_t> ours;
    std::vector<size_t> theirs;
    for (const size_t index : indexes) {
      if (!request.leases.Take(KeyOf(request, index, pin))) {
        theirs.push_back(index);
      } else if (!ReportIfKept(request, index)) {
        ours.push_back(index);
      }
    }
    Obtain(request, std::move(ours));

    const Clock::time_point deadline = Clock::now() + options_.timeout;
    std::erase_if(theirs, [&](size_t index) {
      const Key key = KeyOf(request, index, pin);
      for (Duration poll(1); !request.leases.Take(key) && Clock::now() < deadline; poll *= 2) {
        std::this_thread::sleep_for(poll = std::min(poll, kLongestPoll));
      }
      request.leases.Release(key);
      return ReportIfKept(request, index);
    });
    Obtain(request, std::move(theirs));
  }

  // From the service, or else from the local compiler.
  void Obtain(Request& request, std::vector<size_t> indexes) {
    Order& order = request.order;
    order.left = std::move(indexes);
    if (order.left.empty()) return;
    std::optional<Outage> outage = fallback_.OutageFor(order.target);
    if (!outage) outage = AskService(request);
    request.leases.ReleaseAll();
    if (!outage) return;
    if (options_.no_fallback || !IsTransient(outage->cause)) {
      for (const size_t index : order.left) request.on_result(index, outage->cause);
    } else {
      TendInBackground();
      fallback_.Compile(order, *outage,
                        std::bind_front(&ServiceSource::Report, this, std::ref(request)));
    }
  }

  // A request with no pin could get any build, so none is sent while the service is out of reach.
  std::optional<Error> AwaitBuild(Request& request) {
    const Clock::time_point deadline =
        request.start + std::min(options_.connect_timeout, options_.timeout);
    for (Backoff backoff; job_.build().empty();) {
      if (const std::optional<Error>& error = request.unreachable) {
        if (!IsTransient(*error) || Clock::now() >= deadline) return error;
        backoff.Pause(Backoff::kLongestForFailover, deadline);
      }
      request.unreachable = job_.Settle(kLongestSilence);
      if (!request.unreachable) break;
    }
    return std::nullopt;
  }

  // Returns why some graphs are left, if so.
  std::optional<Outage> AskService(Request& request) {
    const Target& target = request.order.target;
    if (const std::optional<Error> error = AwaitBuild(request)) return Outage{*error, target};
    while (true) {
      const std::string build = job_.build();
      const std::string pin = job_.PinFor(target);
      const auto on_result = [&](size_t index, CompileOutcome outcome) {
        if (const auto* compiled = std::get_if<Compiled>(&outcome)) {
          job_.Adopt(compiled->fingerprint);
          job_.NoteServed();
        }
        Report(request, index, std::move(outcome));
      };
      const std::optional<Failure> failure =
          CompileOnService(request.order, on_result, replicas_, pin, options_,
                           std::bind_front(&Leases::OnWait, &request.leases));
      if (!failure) return std::nullopt;
      Outage outage{failure->error, target};
      if (!IsTransient(failure->error)) return outage;

      const bool compiles_here = fallback_.HasOwnBuild(target);
      const Job::Fate fate = fallback_.Reconsider(build, failure->census, target);
      if (fate == Job::Fate::kMoved || (fate == Job::Fate::kOrphaned && !compiles_here)) continue;
      if (failure->census.Serves(pin) && compiles_here) {
        outage.probe_from = Clock::now() + kDistrust;
      }
      return outage;
    }
  }

  void Report(Request& request, size_t index, CompileOutcome outcome) {
    if (const auto* compiled = std::get_if<Compiled>(&outcome);
        compiled && !request.hashes.empty()) {
      const std::string pin = job_.PinFor(request.order.target);
      const Key key = KeyOf(request, index, pin);
      if (Matches(compiled->fingerprint, pin)) node_.Keep(key, *compiled);
      request.leases.Release(key);
    }
    request.on_result(index, std::move(outcome));
  }

  void TendInBackground() {
    std::call_once(tended_, [this] {
      background_.emplace(1);
      background_->Post([this] { Tend(); }, kProbePeriod);
    });
  }

  void Tend() {
    if (replicas_.is_stopped()) return;
    try {
      fallback_.outage() ? fallback_.Probe() : job_.Renew();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next request reports it.
    }
    background_->Post([this] { Tend(); }, kProbePeriod);
  }

  const ClientOptions options_;
  const Warn warn_;
  Replicas replicas_;
  NodeCache node_;
  Job job_;
  Fallback fallback_;
  std::once_flag tended_;
  std::optional<TaskRunner> background_;
};

}  // namespace
}  // namespace kiln::client

std::unique_ptr<kiln::Source> kiln::MakeServiceSource(const ClientOptions& options, Warn warn) {
  return std::make_unique<client::ServiceSource>(options, std::move(warn));
}
