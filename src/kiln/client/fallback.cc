#include "kiln/client/fallback.h"

namespace kiln::client {
namespace {

constexpr Duration kQuickLook(500);
// How many connect timeouts a job waits for its build to be served again, if it has it here.
constexpr int kPatienceWithOwnBuild = 12;

}  // namespace

Fallback::Fallback(const ClientOptions& options, Replicas& replicas, Job& job, Warn warn)
    : options_(options), replicas_(replicas), job_(job), warn_(std::move(warn)) {}

void Fallback::Compile(const Order& order, const Outage& outage,
                       const Client::OnResult& on_result) {
  const auto report = [&](size_t index, CompileOutcome outcome) {
    if (const auto* compiled = std::get_if<Compiled>(&outcome)) {
      ++count_;
      Begin(outage);
      warn_("fallback", Format("compiling locally, because {}", outage.cause.what()));
      job_.Adopt(compiled->fingerprint);
      if (!Matches(compiled->fingerprint, job_.PinFor(order.target))) {
        warn_("local build " + job_.build(),
              Format("the local compiler {} is not this job's {}, so its kernels may round "
                     "differently",
                     compiled->fingerprint, job_.build()));
      }
    } else if (const auto& error = std::get<Error>(outcome); IsTransient(error)) {
      // With no local compiler to speak of, the service is the only hope for the next graph.
      End();
      outcome = Error(outage.cause.code(),
                      Format("{}; and locally: {}", outage.cause.what(), error.what()));
    }
    on_result(index, std::move(outcome));
  };
  local().CompileBatch(order.programs, order.left, order.target, order.options, report);
}

std::string Fallback::Fingerprint(const Target& target) {
  try {
    return options_.no_fallback ? "" : local().Fingerprint(target);
  } catch (const Error&) {
    return {};
  }
}

bool Fallback::HasOwnBuild(const Target& target) {
  const std::string local = Fingerprint(target);
  return !local.empty() && Matches(local, job_.PinFor(target));
}

Job::Fate Fallback::Reconsider(const std::string& lost, const Census& census,
                               const Target& target) {
  const int timeouts = HasOwnBuild(target) ? kPatienceWithOwnBuild : 1;
  return job_.Reconsider(lost, census, target, timeouts * options_.connect_timeout);
}

void Fallback::Begin(const Outage& outage) {
  const std::scoped_lock lock(mutex_);
  if (!outage_) outage_ = outage;
}

void Fallback::End() {
  const std::scoped_lock lock(mutex_);
  outage_.reset();
}

std::optional<Outage> Fallback::outage() {
  const std::scoped_lock lock(mutex_);
  return outage_;
}

// A kernel of a second build is worth a look at the service first.
std::optional<Outage> Fallback::OutageFor(const Target& target) {
  std::optional<Outage> current = outage();
  if (!current || HasOwnBuild(target)) return current;
  if (!Fingerprint(target).empty() && !replicas_.Survey("", kQuickLook, {}).Serves("")) {
    return current;
  }
  End();
  return std::nullopt;
}

void Fallback::Probe() {
  const std::optional<Outage> current = outage();
  if (!current || Clock::now() < current->probe_from) return;
  const std::string build = job_.build();
  const std::string pin = job_.PinFor(current->target);
  const Census census = replicas_.Survey(pin, kLongestSilence, {});
  if (replicas_.is_stopped()) return;
  if (Reconsider(build, census, current->target) == Job::Fate::kMoved || census.Serves(pin)) {
    End();
    replicas_.KeepOnly(job_.PinFor(current->target));
  }
}

LocalSource& Fallback::local() {
  const std::scoped_lock lock(mutex_);
  if (!local_) {
    ClientOptions shared = options_;
    shared.workers.node_wide = true;  // An outage sends every rank of the node here at once.
    local_ = MakeLocalSource(shared, warn_);
  }
  return *local_;
}

}  // namespace kiln::client
