#include "kiln/agent/connection.h"

#include <pthread.h>

#include <cstdlib>

namespace kiln::agent {

Connection& Connection::OfThisProcess() {
  static auto* const connection = new Connection;  // Other threads may use it during exit.
  return *connection;
}

namespace {

// Made while there is one thread, since a fork would never see the end of its making.
[[maybe_unused]] const Connection& made_at_load = Connection::OfThisProcess();

}  // namespace

Connection::Connection() {
  static constexpr auto kLock = [] { OfThisProcess().mutex_.lock(); };
  static constexpr auto kUnlock = [] { OfThisProcess().mutex_.unlock(); };
  // An agent lives until every copy of its pipe is closed, so a fork drops its own at once.
  static constexpr auto kDropAndUnlock = [] {
    OfThisProcess().agent_.reset();
    kUnlock();
  };
  pthread_atfork(kLock, kUnlock, kDropAndUnlock);
  std::atexit([] {
    kLock();
    kDropAndUnlock();
  });
}

std::vector<Outcome> Connection::Ask(Request request, const Waiting& waiting) {
  std::optional<std::vector<Message>> replies;
  for (int tries = 1; !replies; ++tries) {
    const std::shared_ptr<Agent> agent = CurrentAgent(request.builds);
    waiting.around([&] {
      const std::string header = EncodeHeader(request);
      std::vector<std::string_view> parts{header};
      for (const Job& job : request.jobs) parts.push_back(job.bytes);
      replies = agent->Ask(parts, request.jobs.size(), waiting.on_wait, waiting.deadline);
    });
    if (!replies && tries == 2) {
      Fail(ErrorCode::kInternal, "the kiln program twice gave no answer ({})", agent->ending());
    }
  }

  std::vector<Outcome> outcomes(request.jobs.size());
  for (Message& message : *replies) {
    Reply reply = DecodeReply(std::move(message));
    if (const auto* answer = std::get_if<Answer>(&reply.outcome)) {
      const std::scoped_lock lock(mutex_);
      for (const auto& [server, build] : answer->builds) builds_[server] = build;
    }
    std::visit([&](auto& outcome) { outcomes.at(reply.job) = std::move(outcome); }, reply.outcome);
  }
  return outcomes;
}

std::shared_ptr<Agent> Connection::agent() const {
  const std::scoped_lock lock(mutex_);
  return agent_;
}

std::shared_ptr<Agent> Connection::CurrentAgent(Builds& builds) {
  const std::scoped_lock lock(mutex_);
  if (!agent_ || !agent_->IsCurrent()) agent_ = std::make_shared<Agent>();
  builds = builds_;
  return agent_;
}

}  // namespace kiln::agent
