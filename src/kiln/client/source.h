#pragma once

#include <memory>

#include "kiln/client/client.h"

namespace kiln {

namespace client {
class Replicas;
}

// Where a client gets artifacts. Thread-safe.
class Source {
 public:
  virtual ~Source() = default;

  // Reports each of `indexes` once, on this thread.
  virtual void CompileBatch(std::span<const Program> programs, std::vector<size_t> indexes,
                            const Target& target, const CompileOptions& options,
                            const Client::OnResult& on_result) = 0;
  // `request` is a serialized v1::ExplainRequest.
  virtual std::string Explain(const std::string& request, const Target& target) = 0;
  virtual void Prestart(const Target& target) = 0;
  virtual void CheckHealth() = 0;
  virtual uint64_t fallback_count() const { return 0; }
  virtual std::string build() const { return {}; }
  // Null with no server.
  virtual client::Replicas* replicas() { return nullptr; }
};

// Worker processes and caches on this machine.
class LocalSource : public Source {
 public:
  // Throws if there is no compiler for the target here, or if it is not the pinned one.
  virtual std::string Fingerprint(const Target& target) = 0;
};

// Hears of trouble that does not fail a request. `topic` tells repeats from news.
using Warn = std::function<void(const std::string& topic, const std::string& message)>;

std::unique_ptr<LocalSource> MakeLocalSource(const ClientOptions& options, Warn warn);

// What this node was served, then the service, then a local compiler.
std::unique_ptr<Source> MakeServiceSource(const ClientOptions& options, Warn warn);

// Whether another replica, a later try or a local compiler might do better.
inline bool IsTransient(const Error& error) {
  return error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kBusy ||
         error.code() == ErrorCode::kIncompatible;
}

}  // namespace kiln
