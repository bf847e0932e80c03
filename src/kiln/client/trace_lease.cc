#include "kiln/client/trace_lease.h"

#include "kiln/cache/task_runner.h"

namespace kiln::client {
namespace {

struct Ended : std::exception {};

void GiveUp(TraceKeeper& keeper, const TraceName& name, const std::string& claimant) {
  try {
    keeper.GiveUp(name, claimant);
  } catch (const TraceTrouble&) {  // NOLINT(bugprone-empty-catch): the lease lapses instead.
  }
}

}  // namespace

TraceLease::TraceLease(TraceKeeper& keeper, const TraceName& name, TraceQuery query,
                       Duration longest)
    : keeper_(keeper),
      name_(name),
      claimant_(query.claimant),
      renewer_(&TraceLease::Renew, this, std::move(query), longest) {}

// To cancel the renewal first would look like our death, and only one waiter would go on.
TraceLease::~TraceLease() {
  if (!ended_) GiveUp(keeper_, name_, claimant_);
  ended_ = true;
  renewer_.join();
}

void TraceLease::Renew(TraceQuery query, Duration longest) {
  const Clock::time_point deadline = Clock::now() + longest;
  const auto on_wait = [&] {
    if (!ended_ && Clock::now() > deadline) {
      GiveUp(keeper_, name_, claimant_);
      ended_ = true;
    }
    if (ended_) throw Ended();
  };
  query.renews = true;
  try {
    while (keeper_.Ask(name_, query, on_wait).state != TraceAnswer::State::kGoAhead) on_wait();
    ended_ = true;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): at worst, another traces too.
  }
}

}  // namespace kiln::client
