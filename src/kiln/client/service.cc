#include "kiln/client/service.h"

#include "kiln/cache/entry.h"
#include "kiln/client/source.h"
#include "kiln/graph/size_limits.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/transport.h"
#include "kiln/rpc/wire.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::client {
namespace {

constexpr size_t kMaxBatchGraphs = 4096;
constexpr size_t kFramingBytes = 8;  // Around each request of a batch.
// Time for a silent replica, and then another's answer.
constexpr Duration kLongestHaste = 2 * kLongestSilence;
constexpr size_t kHastyBytesPerMs = 256;

void CheckSize(size_t bytes) {
  if (bytes + kFramingBytes > kMaxProgramBytes) {
    Invalid("the request has {} bytes, past the limit of {} MiB", bytes, kMaxProgramBytes >> 20);
  }
}

Error Damaged(const Link& link) {
  return link.ErrorFrom({grpc::StatusCode::UNKNOWN, "its answer arrived damaged"});
}

std::string RequestFor(const Order& order, size_t index, const std::string& pin,
                       google::protobuf::Arena& arena) {
  auto& request = *google::protobuf::Arena::Create<v1::CompileRequest>(&arena);
  ToProto(order.programs[index], request.mutable_program());
  request.set_target(order.target.ToString());
  request.set_artifact_abi(kArtifactAbi);
  if (!order.options.cache) request.mutable_options()->set_bypass_cache(true);
  if (!pin.empty()) request.mutable_options()->set_fingerprint(pin);
  std::string bytes = request.SerializeAsString();
  CheckSize(bytes.size());
  return bytes;
}

// As many graphs as one call holds.
class CompileErrand : public Errand {
 public:
  CompileErrand(const Client::OnResult& on_result, Replicas& replicas, bool warm)
      : on_result_(on_result), replicas_(replicas) {
    if (warm) headers_.emplace_back(rpc::kWarmHeader, "1");
  }

  // False if it is full.
  bool Add(size_t index, std::string request) {
    bytes_ += kFramingBytes + request.size();
    if (bytes_ > kMaxProgramBytes || requests_.size() == kMaxBatchGraphs) return false;
    requests_.emplace(index, std::move(request));
    return true;
  }

  std::vector<size_t> Unanswered() const {
    std::vector<size_t> indexes;
    indexes.reserve(requests_.size());
    for (const auto& [index, request] : requests_) indexes.push_back(index);
    return indexes;
  }

  size_t left() const override { return requests_.size(); }

  Request NextRequest() override {
    if (const auto& [index, request] = *requests_.begin(); requests_.size() == 1) {
      return {"/kiln.v1.Compiler/Compile", request,
              std::bind_front(&CompileErrand::TakeOne, this, index), Call::Replies::kOne, headers_};
    }
    std::string batch;
    for (const auto& [index, request] : requests_) rpc::AppendToBatch(request, batch);
    return {"/kiln.v1.Compiler/CompileBatch", std::move(batch),
            std::bind_front(&CompileErrand::TakeMany, this, Unanswered()), Call::Replies::kStream,
            headers_};
  }

 private:
  std::optional<Error> TakeOne(size_t index, const Link& link, const std::string& reply) {
    v1::CompileResponse response;
    if (!response.ParseFromString(reply)) return Damaged(link);
    return Settle(index, Accept(link, response));
  }

  std::optional<Error> TakeMany(const std::vector<size_t>& sent, const Link& link,
                                const std::string& reply) {
    v1::CompileBatchResponse response;
    if (!response.ParseFromString(reply)) return Damaged(link);
    std::optional<Error> trouble;
    for (v1::CompileBatchResponse::Result& result : *response.mutable_results()) {
      if (result.index() >= sent.size()) continue;
      if (auto error = Settle(sent[result.index()], OutcomeOf(link, result))) trouble = error;
    }
    return trouble;
  }

  CompileOutcome OutcomeOf(const Link& link, v1::CompileBatchResponse::Result& result) {
    if (!result.has_failure()) return Accept(link, *result.mutable_response());
    const auto code = static_cast<grpc::StatusCode>(result.failure().code());
    return Verdict(replicas_, link, {code, result.failure().message()});
  }

  static CompileOutcome Accept(const Link& link, v1::CompileResponse& response) {
    if (BytesOf(Sha256(response.artifact())) != response.artifact_sha256() ||
        !v1::Origin_IsValid(response.origin())) {
      return Damaged(link);
    }
    return Compiled{std::make_shared<const std::string>(std::move(*response.mutable_artifact())),
                    response.key(), static_cast<Origin>(response.origin()), response.fingerprint()};
  }

  // Reports an outcome, unless another try may do better.
  std::optional<Error> Settle(size_t index, CompileOutcome outcome) {
    const Error* error = std::get_if<Error>(&outcome);
    if (error != nullptr && IsTransient(*error)) return *error;
    if (requests_.erase(index) > 0) on_result_(index, std::move(outcome));
    return std::nullopt;
  }

  const Client::OnResult& on_result_;
  Replicas& replicas_;
  Headers headers_;
  std::map<size_t, std::string> requests_;  // The unanswered, by index.
  size_t bytes_ = 0;
};

// One request, whose reply `check` accepts or says why not.
class SimpleErrand : public Errand {
 public:
  using Check = decltype(Request::take);
  SimpleErrand(const char* method, std::string request, Check check)
      : method_(method), request_(std::move(request)), check_(std::move(check)) {}

  void Run(Replicas& replicas, const ClientOptions& options, const OnWait& on_wait = {}) {
    if (const auto failure = Exchange(*this, replicas, options.fingerprint, options, on_wait)) {
      throw failure->error;
    }
  }

 private:
  size_t left() const override { return done_ ? 0 : 1; }
  bool needs_credentials() const override { return std::string_view(method_) != kHealthCheck; }

  Request NextRequest() override {
    return {method_, request_, [this](const Link& link, const std::string& reply) {
              std::optional<Error> error = check_(link, reply);
              done_ = done_ || !error;
              return error;
            }};
  }

  const char* const method_;
  const std::string request_;
  const Check check_;
  bool done_ = false;
};

class HastyErrand : public SimpleErrand {
  using SimpleErrand::SimpleErrand;
  bool waits_for_room() const override { return false; }
};

}  // namespace

std::optional<Failure> CompileOnService(Order& order, const Client::OnResult& on_result,
                                        Replicas& replicas, const std::string& pin,
                                        const ClientOptions& options, const OnWait& on_wait) {
  while (!order.left.empty()) {
    CompileErrand errand(on_result, replicas, order.options.warm);
    auto next = order.left.begin();
    for (google::protobuf::Arena arena; next != order.left.end(); ++next) {
      try {
        if (!errand.Add(*next, RequestFor(order, *next, pin, arena))) break;
      } catch (const Error& error) {
        on_result(*next, error);
      }
    }
    order.left.erase(order.left.begin(), next);
    if (std::optional<Failure> failure = Exchange(errand, replicas, pin, options, on_wait)) {
      const std::vector<size_t> unanswered = errand.Unanswered();
      order.left.insert(order.left.begin(), unanswered.begin(), unanswered.end());
      return failure;
    }
  }
  return std::nullopt;
}

std::string ExplainOnService(const std::string& request, Replicas& replicas,
                             const ClientOptions& options) {
  CheckSize(request.size());
  v1::ExplainResponse response;
  const auto check = [&](const Link& link, const std::string& reply) {
    return response.ParseFromString(reply) ? std::nullopt : std::optional(Damaged(link));
  };
  SimpleErrand("/kiln.v1.Compiler/Explain", request, check).Run(replicas, options);
  return response.text();
}

void AskInHaste(const char* method, std::string request,
                const std::function<bool(const std::string& reply)>& take, Replicas& replicas,
                const ClientOptions& options, const OnWait& on_wait) {
  ClientOptions hasty = options;
  hasty.fingerprint.clear();
  hasty.connect_timeout = {};
  hasty.timeout = kLongestHaste + Duration(request.size() / kHastyBytesPerMs);
  const auto check = [&](const Link& link, const std::string& reply) {
    return take(reply) ? std::nullopt : std::optional(Damaged(link));
  };
  HastyErrand(method, std::move(request), check).Run(replicas, hasty, on_wait);
}

void CheckHealthOfService(Replicas& replicas, const ClientOptions& options) {
  const auto check = [](const Link& link, const std::string& reply) -> std::optional<Error> {
    if (reply == kServing) return std::nullopt;
    return link.ErrorFrom(rpc::Unavailable("it is not ready, or is shutting down"));
  };
  SimpleErrand(kHealthCheck, "", check).Run(replicas, options);
}

}  // namespace kiln::client
