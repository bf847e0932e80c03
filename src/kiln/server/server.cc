#include "kiln/server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <future>
#include <iostream>

#include "kiln/cache/worker_protocol.h"
#include "kiln/graph/size_limits.h"
#include "kiln/rpc/transport.h"
#include "kiln/server/log.h"
#include "kiln/server/service.h"
#include "kiln/server/socket.h"

namespace kiln::server {
namespace {

constexpr int kMaxCallsPerConnection = 256;
// Clients look up our name again when a connection ends, and so find replicas that were added.
constexpr int kConnectionAgeMs = 300'000;
constexpr int kIdlePingMs = 60'000;
constexpr size_t kMemoShareOfMemory = 16;

// Takes SIGTERM and SIGINT away from every thread, so that one can wait for them.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  bool WaitFor(Duration timeout) const {
    const timespec limit{.tv_sec = timeout.count() / 1000,
                         .tv_nsec = timeout.count() % 1000 * 1'000'000};
    return sigtimedwait(&signals_, nullptr, &limit) > 0;
  }

 private:
  sigset_t signals_{};
};

// Each rank holds a connection, and the usual soft limit is 1,024 descriptors.
void RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

Pipeline::Options PipelineOptions(const ServerOptions& options) {
  std::shared_ptr<ArtifactStore> shared;
  if (!options.valkey.url.empty()) {
    shared = std::make_shared<ValkeyStore>(options.valkey, options.security.insecure);
  }
  return {options.stores, options.workers, shared, options.fingerprint};
}

// We are ready only once a worker has compiled something. Returns the host's fingerprint.
std::string StartWorkers(Pipeline& pipeline) {
  const Target host = Target::Host();
  pipeline.pool().Prestart(pipeline.pool().options().workers, host);
  pipeline.AskAndWait({worker_protocol::kWarmUp, host});
  try {
    Log(Level::kInfo, "cuda", {{"fingerprint", pipeline.Fingerprint(Target::Parse("cuda:sm_80"))}});
  } catch (const Error& error) {
    Log(Level::kWarning, "cuda_unavailable", {{"message", error.what()}});
  }
  return pipeline.Fingerprint(host);
}

void Tune(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(kMaxProgramBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, kConnectionAgeMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kIdlePingMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             rpc::kKeepaliveMs / 4);
}

struct Listener {
  std::string address;
  std::shared_ptr<grpc::ServerCredentials> credentials;
  int port = 0;

  // With the port that was chosen, if 0 was asked for.
  std::string BoundAddress() const {
    if (rpc::SocketPath(address)) return address;
    return Format("{}:{}", address.substr(0, address.rfind(':')), port);
  }
};

std::vector<Listener> CheckListeners(const ServerOptions& options) {
  std::vector<Listener> listeners;
  for (const auto& address :
       options.listen.empty() ? std::vector{DefaultAddress()} : options.listen) {
    if (const auto path = rpc::SocketPath(address)) CheckSocketIsFree(*path);
    listeners.push_back({address, rpc::ServerCredentials(address, options.security)});
  }
  return listeners;
}

std::unique_ptr<grpc::Server> Listen(std::vector<Listener>& listeners, grpc::Service& service) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Tune(builder);
  builder.RegisterService(&service);
  for (Listener& listener : listeners) {
    builder.AddListeningPort(listener.address, listener.credentials, &listener.port);
  }
  const mode_t mask = umask(S_IRWXG | S_IRWXO);  // A Unix socket is for this user alone.
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  umask(mask);
  if (!server) {
    const auto failed = std::ranges::find(listeners, 0, &Listener::port);
    Fail(ErrorCode::kUnavailable, "cannot listen on {}: it is in use, or not ours to take",
         Quote((failed == listeners.end() ? listeners[0] : *failed).address));
  }
  server->GetHealthCheckService()->SetServingStatus("kiln.v1.Compiler", true);
  return server;
}

// A second signal cuts it short. Compiles that are interrupted fail as UNAVAILABLE, so their
// clients go to another replica.
void Drain(grpc::Server& server, Pipeline& pipeline, const StopSignals& signals,
           const ServerOptions& options) {
  Log(Level::kInfo, "draining");
  server.GetHealthCheckService()->Shutdown();
  bool hurry = signals.WaitFor(options.drain_delay);
  const Clock::time_point deadline = Clock::now() + options.drain_timeout;
  auto finished = std::async(std::launch::async, [&] {
    server.Shutdown(std::chrono::system_clock::now() + options.drain_timeout);
  });
  while (!hurry && finished.wait_for(Duration(20)) != std::future_status::ready) {
    hurry = signals.WaitFor({}) || Clock::now() > deadline;
  }
  pipeline.cache().Stop();
  grpc_server_cancel_all_calls(server.c_server());
}

}  // namespace

void Serve(const ServerOptions& options) {
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  RaiseDescriptorLimit();
  StartLogging(options.log_level);

  std::vector<Listener> listeners = CheckListeners(options);
  std::optional<TokenFile> tokens;
  if (!options.security.token_file.empty()) tokens.emplace(options.security.token_file);
  Telemetry telemetry;
  Pipeline pipeline(PipelineOptions(options), telemetry);
  FrontDesk desk(pipeline, telemetry, options.stores.memory_cache.bytes / kMemoShareOfMemory);
  const std::shared_ptr<grpc::Service> service =
      MakeService(desk, telemetry, tokens ? &*tokens : nullptr);
  const std::string fingerprint = StartWorkers(pipeline);

  std::string banner;
  Telemetry::Endpoint metrics;
  if (!options.metrics.empty()) {
    metrics = telemetry.Expose(options.metrics, fingerprint, [&] {
      return Telemetry::Levels{pipeline.pool().options().workers,
                               pipeline.cache().compiles_in_flight(), pipeline.pool().queue_depth(),
                               pipeline.cache().memory_bytes()};
    });
    banner = Format("metrics at http://{}:{}/metrics\n",
                    options.metrics.substr(0, options.metrics.rfind(':')), metrics.port);
  }
  const std::unique_ptr<grpc::Server> server = Listen(listeners, *service);
  for (const Listener& listener : listeners) {
    Log(Level::kInfo, "listening",
        {{"address", listener.BoundAddress()}, {"fingerprint", fingerprint}});
    banner += Format("listening on {}\n", listener.BoundAddress());
  }
  std::cout << banner << std::flush;

  for (std::string flaw; !signals.WaitFor(Duration(500));) {
    const std::string before = std::exchange(flaw, tokens ? tokens->Reload() : "");
    if (flaw.empty() || flaw == before) continue;
    Log(Level::kError, "reload_failed", {{"file", "token-file"}, {"message", flaw}});
  }
  Drain(*server, pipeline, signals, options);
  Log(Level::kInfo, "stopped");
}

}  // namespace kiln::server
