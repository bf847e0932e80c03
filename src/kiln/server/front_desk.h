#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <string_view>

#include "kiln/cache/pipeline/pipeline.h"
#include "kiln/server/telemetry.h"
#include "kiln/worker/request.h"

namespace kiln::v1 {
class CompileResponse;
}

namespace kiln::server {

// Takes requests as the bytes that arrived, and finds their keys. One that was seen before is not
// read again. A short one is read on a thread, and any other by a *reader*: a worker that never
// compiles. So no graph can take this process past its budget, and no hit waits behind a compile.
class FrontDesk {
 public:
  FrontDesk(Pipeline& pipeline, Telemetry& telemetry, size_t memo_bytes);

  struct Served {
    Found found;
    std::string fingerprint;

    // All but the artifact itself, which a caller may want to send without a copy.
    void Describe(v1::CompileResponse& response) const;
  };
  using Answer = std::variant<Served, Error>;
  using Done = std::function<void(Answer)>;

  // Neither blocks. Each calls `done` once, on any thread, perhaps before it returns. A request
  // to compile must live until then. `warm` is as in CompileJob.
  void Compile(std::string_view request, const Caller& caller, bool warm, Done done);
  void Explain(std::string_view request, const Caller& caller,
               std::function<void(Pipeline::Answer)> done);

  int QuotaOf(const std::string& team) const { return pipeline_.pool().quotas().Of(team); }
  // As for WorkerPool, for both the readers and the compilers.
  void DropAbandoned();
  void Stop();

 private:
  struct Memo {
    KeyParts parts;
    Key key{};
    bool use_cache = true;
  };
  using MemoPtr = std::shared_ptr<const Memo>;
  struct Visit;
  using VisitPtr = std::shared_ptr<const Visit>;
  using Summarize = std::function<RequestSummary()>;

  void ReadOnThread(const VisitPtr& visit);
  void ReadInReader(const VisitPtr& visit);
  std::function<void()> Read(const VisitPtr& visit, const Summarize& summarize);
  void Fetch(const VisitPtr& visit, const MemoPtr& memo);
  void Refuse(const Visit& visit, const Error& error);

  Pipeline& pipeline_;
  Telemetry& telemetry_;
  // Both are by the digest of a request.
  Lru<MemoPtr> memos_;
  Quarantine unreadable_;
  std::atomic<int> unread_ = 0;  // Short requests that wait for a thread.
  TaskRunner threads_;
  WorkerPool readers_;
};

}  // namespace kiln::server
