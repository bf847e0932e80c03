#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub_callback.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <map>
#include <random>
#include <sstream>

#include "kiln/cache/entry.h"
#include "kiln/cache/secret_file.h"
#include "kiln/client/retry.h"
#include "kiln/client/source.h"
#include "kiln/graph/size_limits.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/transport.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.grpc.pb.h"

namespace kiln {
namespace {

using google::protobuf::Arena;

constexpr int kMaxResponseBytes = 1 << 30;
constexpr size_t kMaxBatchGraphs = 4096;
constexpr size_t kFramingBytes = 8;  // Around each request of a batch.

// How a channel uses the replicas behind a DNS name.
constexpr std::string_view kOneAtRandom = R"({"pick_first": {"shuffleAddressList": true}})";
constexpr std::string_view kAllInTurn = R"({"round_robin": {}})";

grpc::ChannelArguments ChannelArguments(std::string_view balancing) {
  grpc::ChannelArguments arguments;
  arguments.SetServiceConfigJSON(Format(R"({{"loadBalancingConfig": [{}]}})", balancing));
  arguments.SetMaxReceiveMessageSize(kMaxResponseBytes);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, rpc::kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, rpc::kKeepaliveMs);
  arguments.SetInt(rpc::kPingTimeoutArgument, rpc::kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Despite its name, this one is the time allowed for an attempt to connect.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kConnectAttempt.count());
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2'000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1'000);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // Retry does that, and knows about pins.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return arguments;
}

// One address. It connects when it is first used.
struct Endpoint {
  Endpoint(const std::string& address, std::shared_ptr<grpc::ChannelCredentials> secured_by,
           std::string_view balancing)
      : address(address),
        credentials(std::move(secured_by)),
        socket_path(rpc::SocketPath(address)),
        channel(grpc::CreateCustomChannel(socket_path ? address : "dns:///" + address, credentials,
                                          ChannelArguments(balancing))),
        stub(v1::Compiler::NewStub(channel)) {}

  std::string address;
  std::shared_ptr<grpc::ChannelCredentials> credentials;
  std::optional<std::string> socket_path;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::Compiler::Stub> stub;
};

// A bad graph reads the same with a server as without one. Other errors say which server.
Error ErrorFrom(const Endpoint& endpoint, const grpc::Status& status) {
  Error error = rpc::ToError(status);
  if (error.code() == ErrorCode::kInvalid) return error;
  const bool unreachable = status.error_code() == grpc::StatusCode::UNAVAILABLE;
  return {error.code(),
          Format("the server {} {}: {}{}", Quote(endpoint.address),
                 unreachable ? "is unavailable" : "failed", error.what(),
                 unreachable ? "; check that `kiln serve` listens there, with the same TLS settings"
                             : "")};
}

void Check(const Endpoint& endpoint, const grpc::Status& status) {
  if (!status.ok()) throw ErrorFrom(endpoint, status);
}

void CheckSize(size_t bytes) {
  if (bytes + kFramingBytes > kMaxProgramBytes) {
    Invalid("the request has {} bytes, past the limit of {} MiB", bytes, kMaxProgramBytes >> 20);
  }
}

// We run what the socket sends, so another user must not be able to put one there first.
void CheckOwner(const std::string& socket_path) {
  struct stat status{};
  if (stat(socket_path.c_str(), &status) == 0 && status.st_uid != geteuid() && status.st_uid != 0) {
    Fail(ErrorCode::kDenied, "the socket {} belongs to another user; pass --insecure to trust it",
         Quote(socket_path));
  }
}

CompileOutcome Accept(const Endpoint& endpoint, v1::CompileResponse& response) {
  if (BytesOf(Sha256(response.artifact())) != response.artifact_sha256() ||
      !v1::Origin_IsValid(response.origin())) {
    return ErrorFrom(endpoint, {grpc::StatusCode::UNKNOWN, "its artifact arrived damaged"});
  }
  return Compiled{std::make_shared<const std::string>(std::move(*response.mutable_artifact())),
                  response.key(), static_cast<Origin>(response.origin()), response.fingerprint()};
}

class RemoteSource : public Source {
 public:
  explicit RemoteSource(const ClientOptions& options) : options_(options) {
    std::istringstream addresses(options.server);
    for (std::string address; std::getline(addresses, address, ',');) {
      endpoints_.emplace_back(address, rpc::ClientCredentials(address, options.security),
                              kAllInTurn);
    }
    if (!options.security.token_file.empty()) {
      token_.emplace("--token-file", options.security.token_file);
    }
    std::random_device random;
    name_ = Format("{:x}{:x}", random(), random());
    turn_ = random();
    const Endpoint& chosen = endpoints_[turn_ % endpoints_.size()];
    home_.emplace(chosen.address, chosen.credentials, kOneAtRandom);
  }

  Compiled Compile(const Program& program, const Target& target,
                   const CompileOptions& options) override {
    Arena arena;
    auto* request = Arena::Create<v1::CompileRequest>(&arena);
    Fill(program, target, options, *request);
    return WithRetries([&](Endpoint& endpoint, grpc::ClientContext& context) {
      v1::CompileResponse response;
      Check(endpoint, endpoint.stub->Compile(&context, *request, &response));
      CompileOutcome outcome = Accept(endpoint, response);
      if (const Error* error = std::get_if<Error>(&outcome)) throw *error;
      return std::get<Compiled>(std::move(outcome));
    });
  }

  void CompileBatch(std::span<const Program> programs, std::vector<size_t> indexes,
                    const Target& target, const CompileOptions& options,
                    const Client::OnResult& on_result) override {
    Batch batch{programs, target, options, on_result, {indexes.rbegin(), indexes.rend()}};
    Retry retry(options_);
    for (size_t turn = FirstTurn(); !batch.pending.empty(); ++turn) {
      const size_t before = batch.pending.size();
      const std::optional<Error> error = TryBatch(batch, EndpointAt(turn), retry);
      if (batch.pending.size() < before) retry = Retry(options_);
      if (!error || WaitToRetry(retry, *error)) continue;
      for (const size_t index : std::exchange(batch.pending, {})) on_result(index, *error);
    }
  }

  std::string Explain(const std::string& serialized, const Target& /*target*/) override {
    CheckSize(serialized.size());
    v1::ExplainRequest request;
    KILN_CHECK(request.ParseFromString(serialized));
    return WithRetries([&](Endpoint& endpoint, grpc::ClientContext& context) {
      v1::ExplainResponse response;
      Check(endpoint, endpoint.stub->Explain(&context, request, &response));
      return response.text();
    });
  }

  void Prestart(const Target& /*target*/) override {}

  // gRPC ships no health.proto. The request is empty, and this answer is `status: SERVING`.
  void CheckHealth() override {
    WithRetries([&](Endpoint& endpoint, grpc::ClientContext& context) {
      const grpc::Slice empty;
      const grpc::ByteBuffer request(&empty, 1);
      grpc::ByteBuffer response;
      const auto done = std::make_shared<std::promise<grpc::Status>>();
      grpc::GenericStubCallback(endpoint.channel)
          .UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                     [done](const grpc::Status& status) { done->set_value(status); });
      Check(endpoint, done->get_future().get());
      grpc::Slice bytes;
      Check(endpoint, response.DumpToSingleSlice(&bytes));
      if (std::string(bytes.begin(), bytes.end()) != "\x08\x01") {
        Check(endpoint, {grpc::StatusCode::UNAVAILABLE, "it is shutting down"});
      }
      return true;
    });
  }

 private:
  struct Batch {
    std::span<const Program> programs;
    const Target& target;
    const CompileOptions& options;
    const Client::OnResult& on_result;
    std::vector<size_t> pending;  // Not yet reported. The next to send is last.
  };

  // A client keeps to one replica until that fails it. If each took all in turn, every replica
  // would need a handshake and a connection for every rank, however many replicas there were.
  Endpoint& EndpointAt(size_t turn) {
    return roaming_ ? endpoints_[turn % endpoints_.size()] : *home_;
  }

  // The turn after the home's is another address's.
  size_t FirstTurn() { return roaming_ ? turn_++ : turn_.load(); }

  bool WaitToRetry(Retry& retry, const Error& error) {
    if (IsTransient(error)) roaming_ = true;
    return retry.WaitAfter(error);
  }

  // Returns the request's size.
  size_t Fill(const Program& program, const Target& target, const CompileOptions& options,
              v1::CompileRequest& request) const {
    ToProto(program, request.mutable_program());
    request.set_target(target.ToString());
    request.set_artifact_abi(kArtifactAbi);
    if (!options.cache) request.mutable_options()->set_bypass_cache(true);
    if (!options_.fingerprint.empty()) {
      request.mutable_options()->set_fingerprint(options_.fingerprint);
    }
    const size_t bytes = request.ByteSizeLong();
    CheckSize(bytes);
    return bytes;
  }

  void Prepare(grpc::ClientContext& context, Endpoint& endpoint, const Retry& retry) {
    if (endpoint.socket_path && !options_.security.insecure &&
        endpoint.channel->GetState(false) != GRPC_CHANNEL_READY) {
      CheckOwner(*endpoint.socket_path);
    }
    context.set_deadline(std::chrono::system_clock::now() + retry.time_left());
    context.AddMetadata(rpc::kClientHeader, name_);
    if (token_) {
      context.AddMetadata(rpc::kAuthorizationHeader, std::string(rpc::kBearer) + token_->Secret());
    }
  }

  template <typename Attempt>
  std::invoke_result_t<Attempt, Endpoint&, grpc::ClientContext&> WithRetries(Attempt attempt) {
    Retry retry(options_);
    for (size_t turn = FirstTurn();; ++turn) {
      try {
        grpc::ClientContext context;
        Endpoint& endpoint = EndpointAt(turn);
        Prepare(context, endpoint, retry);
        return attempt(endpoint, context);
      } catch (const Error& error) {
        if (!WaitToRetry(retry, error)) throw;
      }
    }
  }

  // Moves as many pending graphs as fit into `request`, and returns their indexes.
  std::vector<std::optional<size_t>> Pack(Batch& batch, v1::CompileBatchRequest& request) const {
    std::vector<std::optional<size_t>> sent;
    for (size_t bytes = 0; !batch.pending.empty() && sent.size() < kMaxBatchGraphs;) {
      const size_t index = batch.pending.back();
      try {
        bytes += kFramingBytes +
                 Fill(batch.programs[index], batch.target, batch.options, *request.add_requests());
      } catch (const Error& error) {
        request.mutable_requests()->RemoveLast();
        batch.pending.pop_back();
        batch.on_result(index, error);
        continue;
      }
      if (bytes > kMaxProgramBytes) {
        request.mutable_requests()->RemoveLast();
        break;
      }
      batch.pending.pop_back();
      sent.emplace_back(index);
    }
    return sent;
  }

  // One call. What it leaves unanswered is pending again, and the error says why.
  std::optional<Error> TryBatch(Batch& batch, Endpoint& endpoint, const Retry& retry) {
    grpc::ClientContext context;
    try {
      Prepare(context, endpoint, retry);
    } catch (const Error& error) {
      return error;
    }
    Arena arena;
    auto* request = Arena::Create<v1::CompileBatchRequest>(&arena);
    std::vector<std::optional<size_t>> unanswered = Pack(batch, *request);
    if (unanswered.empty()) return std::nullopt;

    Error reason = ErrorFrom(endpoint, {grpc::StatusCode::UNKNOWN, "it left a graph unanswered"});
    const auto stream = endpoint.stub->CompileBatch(&context, *request);
    for (v1::CompileBatchResponse response; stream->Read(&response);) {
      for (v1::CompileBatchResponse::Result& result : *response.mutable_results()) {
        if (result.index() >= unanswered.size() || !unanswered[result.index()]) continue;
        CompileOutcome outcome = OutcomeOf(endpoint, result);
        if (const Error* error = std::get_if<Error>(&outcome); error && IsTransient(*error)) {
          reason = *error;
        } else {
          batch.on_result(*std::exchange(unanswered[result.index()], {}), std::move(outcome));
        }
      }
    }
    if (const grpc::Status status = stream->Finish(); !status.ok()) {
      reason = ErrorFrom(endpoint, status);
    }

    const size_t untried = batch.pending.size();
    for (auto index = unanswered.rbegin(); index != unanswered.rend(); ++index) {
      if (*index) batch.pending.push_back(**index);
    }
    return batch.pending.size() == untried ? std::nullopt : std::optional(reason);
  }

  static CompileOutcome OutcomeOf(const Endpoint& endpoint,
                                  v1::CompileBatchResponse::Result& result) {
    if (!result.has_failure()) return Accept(endpoint, *result.mutable_response());
    const auto code = static_cast<grpc::StatusCode>(result.failure().code());
    return ErrorFrom(endpoint, {code, result.failure().message()});
  }

  const ClientOptions options_;
  std::vector<Endpoint> endpoints_;
  std::optional<Endpoint> home_;
  std::atomic<bool> roaming_ = false;
  std::optional<SecretFile> token_;
  std::string name_;
  std::atomic<size_t> turn_;
};

}  // namespace

std::unique_ptr<Source> MakeRemoteSource(const ClientOptions& options) {
  return std::make_unique<RemoteSource>(options);
}

}  // namespace kiln
