#include "kiln/server/front_desk.h"

#include "kiln/base/cpus.h"
#include "kiln/base/rounding.h"
#include "kiln/cache/failure.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::server {
namespace {

// Each node of a graph holds its own type, which may be 20,000 times the node's bytes.
constexpr size_t kShortRequestBytes = 4096;
constexpr int kMaxThreads = 4;
constexpr int kMaxUnread = 1 << 17;
constexpr int kWorkersForEachReader = 4;
constexpr size_t kLeastMemoBytes = 1 << 20;

WorkerOptions ReaderOptions(WorkerOptions options) {
  options.workers = CeilDiv(options.workers, kWorkersForEachReader);
  // When a job starts, all its ranks send one request before any has been read.
  options.queue = kMaxUnread;
  return options;
}

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

// A request that could not be answered at once.
struct FrontDesk::Visit {
  std::string_view request;
  Digest digest;
  Caller caller;
  bool warm;
  Done done;
  Clock::time_point arrived;
};

void FrontDesk::Served::Describe(v1::CompileResponse& response) const {
  response.set_artifact_sha256(BytesOf(found.entry->digest));
  response.set_key(ToHex(found.entry->key));
  response.set_origin(static_cast<v1::Origin>(found.origin));
  response.set_fingerprint(fingerprint);
}

FrontDesk::FrontDesk(Pipeline& pipeline, Telemetry& telemetry, size_t memo_bytes)
    : pipeline_(pipeline),
      telemetry_(telemetry),
      memos_(std::max(memo_bytes, kLeastMemoBytes)),
      threads_(std::min(kMaxThreads, UsableCpus())),
      readers_(ReaderOptions(pipeline.pool().options()), telemetry) {}

void FrontDesk::Compile(std::string_view request, const Caller& caller, bool warm, Done done) {
  const Clock::time_point arrived = Clock::now();
  const Digest digest = Sha256(request);
  const MemoPtr memo = memos_.Find(digest).value_or(nullptr);
  if (memo && memo->use_cache && !warm) {
    if (EntryPtr entry = pipeline_.cache().FindInMemory(memo->key)) {
      telemetry_.OnAnswer(caller.team, Origin::kMemory, SecondsSince(arrived));
      return done(Served{{std::move(entry), Origin::kMemory}, memo->parts.fingerprint});
    }
  }

  const auto visit =
      std::make_shared<const Visit>(Visit{request, digest, caller, warm, std::move(done), arrived});
  if (memo) return Fetch(visit, memo);
  if (const std::optional<Error> refusal = unreadable_.Find(digest))
    return Refuse(*visit, *refusal);
  request.size() <= kShortRequestBytes ? ReadOnThread(visit) : ReadInReader(visit);
}

void FrontDesk::ReadOnThread(const VisitPtr& visit) {
  if (++unread_ > kMaxUnread) {
    --unread_;
    return Refuse(*visit, {ErrorCode::kBusy, "too many requests wait to be read; try again later"});
  }
  threads_.Post([this, visit] {
    --unread_;
    if (visit->caller.HasLeft()) return Refuse(*visit, Abandoned());
    Read(visit, [&] { return RequestSummary::Of(visit->request); })();
  });
}

void FrontDesk::ReadInReader(const VisitPtr& visit) {
  const auto run = [this, visit](Worker& reader) {
    return Read(visit, [&] {
      const WorkerRequest request{worker_protocol::kSummarize, {}, std::string(visit->request)};
      return RequestSummary::Parse(reader.Call(request).payload);
    });
  };
  const auto refuse = [this, visit](const Error& error) { Refuse(*visit, error); };
  readers_.Submit({visit->caller, run, refuse, visit->request.size()});
}

// Returns the next step. The same request may have been read while this one waited.
std::function<void()> FrontDesk::Read(const VisitPtr& visit, const Summarize& summarize) {
  std::optional<Error> refusal = unreadable_.Find(visit->digest);
  MemoPtr memo = memos_.Find(visit->digest).value_or(nullptr);
  try {
    if (!memo && !refusal) {
      const auto [graph, target, pin, use_cache] = summarize();
      const KeyParts parts{graph, target, pipeline_.Fingerprint(target, pin)};
      memo = std::make_shared<const Memo>(Memo{parts, parts.ToKey(), use_cache});
      memos_.Put(visit->digest, memo, sizeof(Memo) + parts.fingerprint.size());
    }
  } catch (const std::exception& error) {
    refusal = AsError(error);
    unreadable_.Note(visit->digest, *refusal);
  }
  if (refusal) return [this, visit, error = *refusal] { Refuse(*visit, error); };
  return [this, visit, memo] { Fetch(visit, memo); };
}

void FrontDesk::Fetch(const VisitPtr& visit, const MemoPtr& memo) {
  CompileJob job{.parts = memo->parts,
                 .payload = [request = visit->request] { return std::string(request); },
                 .caller = visit->caller,
                 .use_cache = memo->use_cache,
                 .warm = visit->warm,
                 .verb = worker_protocol::kCompileRequest};
  pipeline_.cache().Get(std::move(job), [this, visit, memo](const Outcome& outcome) {
    if (const Error* error = std::get_if<Error>(&outcome)) return Refuse(*visit, *error);
    const auto& found = std::get<Found>(outcome);
    telemetry_.OnAnswer(visit->caller.team, found.origin, SecondsSince(visit->arrived));
    visit->done(Served{found, memo->parts.fingerprint});
  });
}

void FrontDesk::Refuse(const Visit& visit, const Error& error) {
  visit.caller.HasLeft() ? telemetry_.OnAbandoned()
                         : telemetry_.OnFailure(visit.caller.team, error);
  visit.done(error);
}

// The worker reads the target from the request.
void FrontDesk::Explain(std::string_view request, const Caller& caller,
                        std::function<void(Pipeline::Answer)> done) {
  pipeline_.Ask(caller, {worker_protocol::kExplain, {}, std::string(request)}, std::move(done));
}

void FrontDesk::DropAbandoned() {
  readers_.DropAbandoned();
  pipeline_.pool().DropAbandoned();
}

void FrontDesk::Stop() {
  readers_.Stop();
  pipeline_.cache().Stop();
}

}  // namespace kiln::server
