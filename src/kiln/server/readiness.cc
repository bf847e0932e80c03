#include "kiln/server/readiness.h"

#include "kiln/cache/worker_protocol.h"
#include "kiln/server/log.h"

namespace kiln::server {
namespace {

constexpr Duration kReloadPeriod(400);
constexpr Duration kProbePeriod(5'000);
constexpr Duration kProbePeriodInDoubt(500);
constexpr Duration kPatienceAtExit(200);

template <typename T>
bool HasEnded(const std::future<T>& future) {
  return future.valid() && future.wait_for(Duration()) == std::future_status::ready;
}

}  // namespace

Readiness::Readiness(Pipeline& pipeline, std::shared_ptr<Gatekeeper> gatekeeper,
                     Telemetry& telemetry)
    : pipeline_(pipeline),
      gatekeeper_(std::move(gatekeeper)),
      telemetry_(telemetry),
      reloader_(1, kPatienceAtExit) {}

bool Readiness::Check() {
  ReloadCredentials();
  ProbeWorkers();
  for (const auto& [file, expiry] : gatekeeper_->Expiries()) telemetry_.SetExpiry(file, expiry);

  std::string trouble = gatekeeper_->Trouble();
  if (trouble.empty()) trouble = worker_trouble_;
  if (trouble.empty() && !trouble_.empty()) Log(Level::kInfo, "ready");
  if (!trouble.empty() && trouble_.empty()) Log(Level::kError, "not_ready", {{"message", trouble}});
  trouble_ = std::move(trouble);
  return trouble_.empty();
}

void Readiness::ReloadCredentials() {
  if (HasEnded(reload_)) {
    for (auto& [file, flaw] : reload_.get()) {
      if (std::exchange(flaws_[file], flaw) != flaw) telemetry_.OnReload(file, flaw);
    }
  }
  if (reload_.valid() || Clock::now() - reloaded_at_ < kReloadPeriod) return;
  reloaded_at_ = Clock::now();
  const auto task = std::make_shared<std::packaged_task<Gatekeeper::Flaws()>>(
      [gatekeeper = gatekeeper_] { return gatekeeper->Reload(); });
  reload_ = task->get_future();
  reloader_.Post([task] { (*task)(); });
}

// The probe is a real compile of a few milliseconds. It belongs to no team, so it has a turn of its
// own in the queue.
void Readiness::ProbeWorkers() {
  if (HasEnded(probe_)) {
    const Pipeline::Answer answer = probe_.get();
    const Error* error = std::get_if<Error>(&answer);
    if (error == nullptr) worker_trouble_.clear();
    if (error != nullptr && error->code() != ErrorCode::kBusy) worker_trouble_ = error->what();
  }
  const uint64_t mishaps = telemetry_.worker_mishaps();
  const bool in_doubt = !worker_trouble_.empty() || mishaps != mishaps_before_probe_;
  const Duration period = in_doubt ? kProbePeriodInDoubt : kProbePeriod;
  if (probe_.valid() || Clock::now() - probed_at_ < period) return;
  probed_at_ = Clock::now();
  mishaps_before_probe_ = mishaps;
  const auto promise = std::make_shared<std::promise<Pipeline::Answer>>();
  probe_ = promise->get_future();
  pipeline_.Ask({}, {worker_protocol::kWarmUp, Target::Host()},
                [promise](Pipeline::Answer answer) { promise->set_value(std::move(answer)); });
}

}  // namespace kiln::server
