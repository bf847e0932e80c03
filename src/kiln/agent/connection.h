#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <variant>
#include <vector>

#include "kiln/agent/agent.h"
#include "kiln/agent/protocol.h"

namespace kiln::agent {

// How a request waits. Only the deadline is of use without an interpreter.
struct Waiting {
  Pipe::Clock::time_point deadline = Pipe::kNever;
  // Runs all that may block. The environment is read outside it.
  std::function<void(const std::function<void()>&)> around = [](const auto& wait) { wait(); };
  // See Agent::Ask.
  std::function<void()> on_wait = [] {};
};

// The deadline came first. The agent carries on, so a later request may find the result cached.
struct Late {};

using Outcome = std::variant<Late, Answer, Error>;

// How the C API and Python reach the SDK. It starts an Agent on demand, and again once that is no
// longer current. Thread-safe, and usable in a fork.
class Connection {
 public:
  static Connection& OfThisProcess();

  // One outcome for each job, in order. It holds no lock while it waits, so `on_wait` may ask too.
  std::vector<Outcome> Ask(Request request, const Waiting& waiting);

  // Null until the first request.
  std::shared_ptr<Agent> agent() const;

 private:
  Connection();
  std::shared_ptr<Agent> CurrentAgent(Builds& builds);

  mutable std::mutex mutex_;
  std::shared_ptr<Agent> agent_;  // A request keeps its own alive.
  Builds builds_;                 // A new agent, also a fork's, carries on with these.
};

}  // namespace kiln::agent
