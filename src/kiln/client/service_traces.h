#pragma once

#include <atomic>
#include <mutex>

#include "kiln/cache/task_runner.h"
#include "kiln/client/options.h"
#include "kiln/client/trace_keeper.h"

namespace kiln::client {

class Replicas;

// Traces on the service, which takes a name's owner from our credentials. After one call has met an
// outage, others fail at once while a background thread looks for the service.
class ServiceTraces : public TraceKeeper {
 public:
  ServiceTraces(const ClientOptions& options, Replicas& replicas);
  ~ServiceTraces() override;

  TraceAnswer Ask(const TraceName& name, const TraceQuery& query,
                  const OnTraceWait& on_wait) override;
  void Put(const TraceName& name, std::string_view trace) override;
  void GiveUp(const TraceName& name, const std::string& claimant) override;

 private:
  using Take = std::function<bool(const std::string& reply)>;
  void Call(
      const char* method, std::string request, const Take& take,
      const OnTraceWait& on_wait = [] {});
  void CheckRefusal(const std::string& refusal);
  [[noreturn]] void BeginOutage(const TraceTrouble& trouble, Duration rest);
  void Probe();

  const ClientOptions& options_;
  Replicas& replicas_;
  std::mutex mutex_;
  std::optional<TraceTrouble> outage_;
  std::atomic<bool> stopping_ = false;
  TaskRunner background_{1};
};

}  // namespace kiln::client
