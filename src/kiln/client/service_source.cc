#include <thread>

#include "kiln/client/job.h"
#include "kiln/client/node_cache.h"
#include "kiln/client/service.h"
#include "kiln/client/source.h"

namespace kiln::client {
namespace {

// How many of a batch's graphs a process leases at once. Each lease is an open file.
constexpr size_t kWindow = 256;
constexpr Duration kRenewLeasesAfter(1'000);
constexpr Duration kLongestPoll(50);
constexpr Duration kProbePeriod(2'000);
constexpr Duration kQuickProbe(500);
// A service that looked well while it failed a request is left alone for this long.
constexpr Duration kDistrust(30'000);
// A job whose own build can compile here waits this many connect timeouts for it to be served
// again.
constexpr int kPatienceWithOwnCompiler = 12;

// The keys that this process fetches for its node.
class Leases {
 public:
  explicit Leases(NodeCache& node) : node_(node) {}
  ~Leases() { ReleaseAll(); }
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;

  bool Take(const Key& key) {
    if (!node_.Lease(key)) return false;
    keys_.insert(key);
    return true;
  }
  void Release(const Key& key) {
    if (keys_.erase(key) > 0) node_.Release(key);
  }
  void ReleaseAll() {
    for (const Key& key : std::exchange(keys_, {})) node_.Release(key);
  }

  // In trouble it lets go, so that the other ranks do not wait out an outage one after another.
  void OnWait(bool healthy) {
    if (!healthy) return ReleaseAll();
    if (Clock::now() < renewed_ + kRenewLeasesAfter) return;
    renewed_ = Clock::now();
    for (const Key& key : keys_) node_.Lease(key);
  }

 private:
  NodeCache& node_;
  std::set<Key> keys_;
  Clock::time_point renewed_ = Clock::now();
};

class ServiceSource : public Source {
 public:
  ServiceSource(const ClientOptions& options, Warn warn)
      : options_(options),
        warn_(std::move(warn)),
        replicas_(options_),
        node_(options_, warn_),
        job_(options_, replicas_, node_, warn_) {}

  ~ServiceSource() override {
    stopping_ = true;
    replicas_.Stop();
    background_.Stop();
  }

  void CompileBatch(std::span<const Program> programs, std::vector<size_t> indexes,
                    const Target& target, const CompileOptions& options,
                    const Client::OnResult& on_result) override {
    Request request{{programs, target, options}, on_result, Leases(node_)};
    const bool keeps = options.cache && !options_.always_ask;
    if (keeps) indexes = HashEach(request, indexes);
    if (const std::optional<Error> unreachable = CurrentOutage() ? std::nullopt : job_.Settle()) {
      if (IsTransient(*unreachable)) StartWithoutService(request, *unreachable);
    }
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
  uint64_t fallback_count() const override { return fallback_count_; }
  std::string build() const override { return job_.build(); }

 private:
  struct Request {
    Order order;
    const Client::OnResult& on_result;
    Leases leases;
    std::map<size_t, Digest> hashes;  // By index. Empty if the node keeps nothing of it.
  };

  // While it lasts, graphs go straight to the local compiler.
  struct Outage {
    Error cause;
    Target target;
    Clock::time_point probe_from;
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

  // The job has no build, and the service cannot give it one. What the node has need not wait.
  void StartWithoutService(const Request& request, const Error& cause) {
    if (request.hashes.empty()) return;
    const Target& target = request.order.target;
    const std::string last = job_.LastBuildOnNode();
    for (const auto& [index, hash] : request.hashes) {
      if (last.empty() || !node_.Find(KeyOf(request, index, PinFor(last, target)))) continue;
      job_.Adopt(last);
      TendInBackground();
      return warn_("kept",
                   Format("using the kernels that this node kept, because {}", cause.what()));
    }
    const std::string local = LocalFingerprint(target);
    for (const auto& [index, hash] : request.hashes) {
      if (!local.empty() && node_.HasCompiled({hash, target, local})) {
        return BeginOutage({cause, target});
      }
    }
  }

  // Fetches those that no other process is fetching, and then waits for the rest.
  void FetchOnceForNode(Request& request, std::span<const size_t> indexes) {
    if (!node_.is_shared() || job_.build().empty() || CurrentOutage()) {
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
    std::optional<Outage> outage = OutageFor(order.target);
    if (!outage) outage = AskService(request);
    request.leases.ReleaseAll();
    if (!outage) return;
    if (options_.no_fallback || !IsTransient(outage->cause)) {
      for (const size_t index : order.left) request.on_result(index, outage->cause);
    } else {
      FallBack(request, *outage);
    }
  }

  // Returns why some graphs are left, if so.
  std::optional<Outage> AskService(Request& request) {
    const Target& target = request.order.target;
    while (true) {
      const std::string build = job_.build();
      const std::string pin = job_.PinFor(target);
      const auto on_result = [&](size_t index, CompileOutcome outcome) {
        if (const auto* compiled = std::get_if<Compiled>(&outcome)) {
          job_.Adopt(compiled->fingerprint);
          job_.NoteServed();
          Keep(request, index, *compiled);
        }
        request.on_result(index, std::move(outcome));
      };
      const std::optional<Failure> failure =
          CompileOnService(request.order, on_result, replicas_, pin, options_,
                           std::bind_front(&Leases::OnWait, &request.leases));
      if (!failure) return std::nullopt;
      Outage outage{failure->error, target};
      if (!IsTransient(failure->error)) return outage;

      const bool compiles_here = CompilesOwnBuild(target);
      const Job::Fate fate = job_.Reconsider(build, failure->census, target, Patience(target));
      if (fate == Job::Fate::kMoved || (fate == Job::Fate::kOrphaned && !compiles_here)) continue;
      if (failure->census.Serves(pin) && compiles_here)
        outage.probe_from = Clock::now() + kDistrust;
      return outage;
    }
  }

  void FallBack(Request& request, const Outage& outage) {
    const auto on_result = [&](size_t index, CompileOutcome outcome) {
      if (const Error* error = std::get_if<Error>(&outcome)) {
        return request.on_result(index, ErrorOfBoth(outage.cause, *error));
      }
      const auto& compiled = std::get<Compiled>(outcome);
      ++fallback_count_;
      BeginOutage(outage);
      warn_("fallback", Format("compiling locally, because {}", outage.cause.what()));
      job_.Adopt(compiled.fingerprint);
      if (!Keep(request, index, compiled)) {
        warn_("local build " + job_.build(),
              Format("the local compiler {} is not this job's {}, so its kernels may round "
                     "differently",
                     compiled.fingerprint, job_.build()));
      }
      request.on_result(index, std::move(outcome));
    };
    const Order& order = request.order;
    local().CompileBatch(order.programs, order.left, order.target, order.options, on_result);
  }

  // False if it is not of the job's build.
  bool Keep(Request& request, size_t index, const Compiled& compiled) {
    const std::string pin = job_.PinFor(request.order.target);
    if (!Matches(compiled.fingerprint, pin)) return false;
    if (request.hashes.empty()) return true;
    const Key key = KeyOf(request, index, pin);
    node_.Keep(key, compiled);
    request.leases.Release(key);
    return true;
  }

  // If there is no local compiler to speak of, the service is the only hope for the next graph.
  Error ErrorOfBoth(const Error& outage, const Error& local) {
    if (!IsTransient(local)) return local;
    EndOutage();
    return {outage.code(), Format("{}; and locally: {}", outage.what(), local.what())};
  }

  LocalSource& local() {
    const std::scoped_lock lock(mutex_);
    if (!local_) {
      // An outage sends every rank of the node here at once.
      ClientOptions shared = options_;
      shared.workers.node_wide = true;
      local_ = MakeLocalSource(shared, warn_);
    }
    return *local_;
  }

  // Empty if nothing can be compiled here.
  std::string LocalFingerprint(const Target& target) {
    try {
      return options_.no_fallback ? "" : local().Fingerprint(target);
    } catch (const Error&) {
      return {};
    }
  }

  bool CompilesOwnBuild(const Target& target) {
    const std::string local = LocalFingerprint(target);
    return !local.empty() && Matches(local, job_.PinFor(target));
  }

  // How long the job waits for its build while others are served.
  Duration Patience(const Target& target) {
    return options_.connect_timeout * (CompilesOwnBuild(target) ? kPatienceWithOwnCompiler : 1);
  }

  std::optional<Outage> CurrentOutage() {
    const std::scoped_lock lock(mutex_);
    return outage_;
  }

  // A kernel of a second build is worth a look at the service first.
  std::optional<Outage> OutageFor(const Target& target) {
    std::optional<Outage> outage = CurrentOutage();
    if (!outage || CompilesOwnBuild(target)) return outage;
    const bool can_compile = !LocalFingerprint(target).empty();
    if (can_compile && !replicas_.Survey("", kQuickProbe, {}).Serves("")) return outage;
    EndOutage();
    return std::nullopt;
  }

  void BeginOutage(const Outage& outage) {
    {
      const std::scoped_lock lock(mutex_);
      if (!outage_) outage_ = outage;
    }
    TendInBackground();
  }

  void EndOutage() {
    const std::scoped_lock lock(mutex_);
    outage_.reset();
  }

  void TendInBackground() {
    if (!is_tended_.exchange(true)) background_.Post([this] { Tend(); }, kProbePeriod);
  }

  void Tend() {
    if (stopping_) return;
    try {
      if (const auto outage = CurrentOutage(); !outage) {
        job_.Renew();
      } else if (Clock::now() > outage->probe_from) {
        Probe(outage->target);
      }
    } catch (
        const Error&) {  // NOLINT(bugprone-empty-catch): a request will meet it, and report it.
    }
    background_.Post([this] { Tend(); }, kProbePeriod);
  }

  void Probe(const Target& target) {
    const std::string build = job_.build();
    const std::string pin = job_.PinFor(target);
    const Census census = replicas_.Survey(pin, kLongestSilence, {});
    if (stopping_) return;
    const Job::Fate fate = job_.Reconsider(build, census, target, Patience(target));
    if (fate == Job::Fate::kMoved || census.Serves(pin)) EndOutage();
  }

  const ClientOptions options_;
  const Warn warn_;
  Replicas replicas_;
  NodeCache node_;
  Job job_;
  std::atomic<uint64_t> fallback_count_ = 0;
  std::atomic<bool> is_tended_ = false;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::optional<Outage> outage_;
  std::unique_ptr<LocalSource> local_;
  TaskRunner background_{1};
};

}  // namespace
}  // namespace kiln::client

std::unique_ptr<kiln::Source> kiln::MakeServiceSource(const ClientOptions& options, Warn warn) {
  return std::make_unique<client::ServiceSource>(options, std::move(warn));
}
