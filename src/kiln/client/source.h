#pragma once

#include <memory>

#include "kiln/client/client.h"

namespace kiln {

// Where a client gets artifacts. Thread-safe.
class Source {
 public:
  virtual ~Source() = default;

  virtual Compiled Compile(const Program& program, const Target& target,
                           const CompileOptions& options) = 0;
  // Reports each of `indexes` once, on this thread.
  virtual void CompileBatch(std::span<const Program> programs, std::vector<size_t> indexes,
                            const Target& target, const CompileOptions& options,
                            const Client::OnResult& on_result) = 0;
  // `request` is a serialized v1::ExplainRequest.
  virtual std::string Explain(const std::string& request, const Target& target) = 0;
  virtual void Prestart(const Target& target) = 0;
  virtual void CheckHealth() = 0;
};

// Hears of trouble that does not fail a request. `topic` tells repeats from news.
using Warn = std::function<void(const std::string& topic, const std::string& message)>;

// Worker processes and caches on this machine.
std::unique_ptr<Source> MakeLocalSource(const ClientOptions& options, Warn warn);

// The service, with retries. An error with IsTransient() means that those have run out.
std::unique_ptr<Source> MakeRemoteSource(const ClientOptions& options);

// Whether another replica, a later try or a local compiler might do better.
inline bool IsTransient(const Error& error) {
  return error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kBusy ||
         error.code() == ErrorCode::kIncompatible;
}

}  // namespace kiln
