#include "kiln/client/service_traces.h"

#include <utility>

#include "kiln/client/service.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::client {
namespace {

constexpr Duration kProbePeriod(2'000);
// A service may pass a probe and still fail us slowly. It then rests this many times as long.
constexpr int kRestForEachWait = 3;
constexpr Duration kRestAfterRefusal(10'000);

TraceTrouble TroubleFrom(const Error& error) {
  switch (error.code()) {
    case ErrorCode::kIncompatible:
      return {ErrorCode::kDenied, "the server keeps no traces"};
    case ErrorCode::kDenied:
      return {ErrorCode::kDenied, "the server refuses the credentials"};
    case ErrorCode::kBusy:
      return {ErrorCode::kBusy, "the server is busy"};
    case ErrorCode::kUnavailable:
      return {ErrorCode::kUnavailable, "the server is unreachable"};
    default:
      return {ErrorCode::kUnavailable, Format("the server failed: {}", error.what())};
  }
}

}  // namespace

ServiceTraces::ServiceTraces(const ClientOptions& options, Replicas& replicas)
    : options_(options), replicas_(replicas) {}

ServiceTraces::~ServiceTraces() {
  stopping_ = true;
  background_.Stop();
}

TraceAnswer ServiceTraces::Ask(const TraceName& name, const TraceQuery& query,
                               const OnTraceWait& on_wait) {
  v1::ClaimTraceRequest request;
  request.set_key(ToHex(name.key));
  request.set_claimant(query.claimant);
  if (query.round) request.set_round(*query.round);
  request.set_renews(query.renews);

  v1::ClaimTraceResponse response;
  TraceAnswer answer;
  const auto take = [&](const std::string& reply) {
    if (!response.ParseFromString(reply) || !v1::Origin_IsValid(response.origin()) ||
        !v1::ClaimTraceResponse::State_IsValid(response.state())) {
      return false;
    }
    answer = {.state = static_cast<TraceAnswer::State>(response.state()),
              .round = response.round(),
              .origin = static_cast<Origin>(response.origin())};
    if (answer.state != TraceAnswer::State::kFound) return true;
    answer.trace = MakeEntry(name.ToKey(), std::move(*response.mutable_trace()));
    return BytesOf(answer.trace->digest) == response.trace_sha256();
  };
  Call("/kiln.v1.Compiler/ClaimTrace", request.SerializeAsString(), take, on_wait);
  CheckRefusal(response.refusal());
  return answer;
}

void ServiceTraces::Put(const TraceName& name, std::string_view trace) {
  v1::PutTraceRequest request;
  request.set_key(ToHex(name.key));
  request.set_trace(trace);
  request.set_trace_sha256(BytesOf(Sha256(trace)));
  v1::PutTraceResponse response;
  Call("/kiln.v1.Compiler/PutTrace", request.SerializeAsString(),
       [&](const std::string& reply) { return response.ParseFromString(reply); });
  CheckRefusal(response.refusal());
  if (!response.stored()) {
    throw TraceTrouble(ErrorCode::kUnavailable, "the server could not store the trace");
  }
}

void ServiceTraces::GiveUp(const TraceName& name, const std::string& claimant) {
  v1::GiveUpTraceRequest request;
  request.set_key(ToHex(name.key));
  request.set_claimant(claimant);
  Call("/kiln.v1.Compiler/GiveUpTrace", request.SerializeAsString(),
       [](const std::string& /*reply*/) { return true; });
}

void ServiceTraces::Call(const char* method, std::string request, const Take& take,
                         const OnTraceWait& on_wait) {
  if (const std::scoped_lock lock(mutex_); outage_) throw *outage_;
  const Clock::time_point start = Clock::now();
  try {
    AskInHaste(method, std::move(request), take, replicas_, options_,
               [&](bool /*healthy*/) { on_wait(); });
  } catch (const Error& error) {
    const TraceTrouble trouble = TroubleFrom(error);
    const Duration least = trouble.code() == ErrorCode::kDenied ? kRestAfterRefusal : kProbePeriod;
    const auto waited = std::chrono::ceil<Duration>(Clock::now() - start);
    BeginOutage(trouble, std::max(least, kRestForEachWait * waited));
  }
}

void ServiceTraces::CheckRefusal(const std::string& refusal) {
  if (!refusal.empty()) BeginOutage({ErrorCode::kDenied, refusal}, kRestAfterRefusal);
}

void ServiceTraces::BeginOutage(const TraceTrouble& trouble, Duration rest) {
  std::unique_lock lock(mutex_);
  const bool is_news = !std::exchange(outage_, trouble);
  lock.unlock();
  if (is_news) background_.Post([this] { Probe(); }, rest);
  throw trouble;
}

// A refusal is quick, so the next call may as well find out whether it stands.
void ServiceTraces::Probe() {
  if (stopping_) return;
  std::unique_lock lock(mutex_);
  const bool was_refused = outage_->code() == ErrorCode::kDenied;
  lock.unlock();
  if (!was_refused) {
    if (!replicas_.Survey("", kLongestSilence, {}).Serves("")) {
      return background_.Post([this] { Probe(); }, kProbePeriod);
    }
    replicas_.KeepOnly("");
  }
  lock.lock();
  outage_.reset();
}

}  // namespace kiln::client
