#include "kiln/server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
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
#include "kiln/server/readiness.h"
#include "kiln/server/service.h"
#include "kiln/server/socket.h"

namespace kiln::server {
namespace {

constexpr int kMaxCallsPerConnection = 256;
// Clients look up our name again when a connection ends, and so find replicas that were added.
constexpr int kConnectionAgeMs = 300'000;
// After that, even a call that trickles or never sends its request must end.
constexpr int kConnectionGraceMs = 1'800'000;
constexpr int kHandshakeMs = 30'000;
// Each open call of reflection, which needs no token, takes one of these.
constexpr int kMaxBlockingThreads = 8;
// Connections leave these to the workers, the stores and the metrics.
constexpr int kSpareDescriptors = 512;
constexpr Duration kTick(100);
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

// Each rank holds a connection, and the usual soft limit is 1,024 descriptors. Returns how many
// connections there is room for.
int RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  const auto descriptors = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, INT_MAX));
  return std::max(descriptors - kSpareDescriptors, descriptors / 2);
}

void LogUnknownVariables(const ServerOptions& options) {
  for (const auto& [name, nearest] : options.unknown_variables) {
    const std::string hint = nearest.empty() ? "" : Format("; did you mean {}?", nearest);
    Log(Level::kWarning, "unknown_variable",
        {{"name", name}, {"message", "the server does not read it" + hint}});
  }
}

void LogSettings(const ServerOptions& options) {
  std::vector<LogField> fields;
  fields.reserve(options.settings.size());
  for (const auto& [name, value] : options.settings) fields.push_back({name, value});
  Log(Level::kInfo, "settings", fields);
}

Pipeline::Options PipelineOptions(const ServerOptions& options) {
  std::shared_ptr<ArtifactStore> shared;
  if (!options.valkey.url.empty()) {
    shared = std::make_shared<ValkeyStore>(options.valkey, options.security.insecure);
  }
  return {options.stores, options.workers, shared, options.fingerprint, options.quotas};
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

void Tune(grpc::ServerBuilder& builder, ByteSize memory, int max_connections) {
  grpc::ResourceQuota quota;
  builder.SetResourceQuota(quota.Resize(memory.bytes).SetMaxThreads(kMaxBlockingThreads));
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, max_connections);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMs);
  builder.SetMaxReceiveMessageSize(kMaxProgramBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, kConnectionAgeMs);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, kConnectionGraceMs);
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

std::vector<std::string> FreeAddresses(const ServerOptions& options) {
  std::vector addresses = options.listen.empty() ? std::vector{DefaultAddress()} : options.listen;
  for (const std::string& address : addresses) {
    if (const auto path = rpc::SocketPath(address)) CheckSocketIsFree(*path);
  }
  return addresses;
}

int CountClients(const std::vector<Listener>& listeners) {
  std::set<int> ports;
  std::set<std::string> paths;
  for (const Listener& listener : listeners) {
    const auto path = rpc::SocketPath(listener.address);
    path ? void(paths.insert(*path)) : void(ports.insert(listener.port));
  }
  return CountConnections(ports, paths);
}

std::unique_ptr<grpc::Server> Listen(std::vector<Listener>& listeners, grpc::Service& service,
                                     ByteSize memory, int max_connections) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Tune(builder, memory, max_connections);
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
void Drain(grpc::Server& server, FrontDesk& desk, const StopSignals& signals,
           const ServerOptions& options, const std::function<void()>& tick) {
  Log(Level::kInfo, "draining");
  bool hurry = false;
  for (const auto end = Clock::now() + options.drain_delay; !hurry && Clock::now() < end; tick()) {
    hurry = signals.WaitFor(kTick);
  }
  const Clock::time_point deadline = Clock::now() + options.drain_timeout;
  // If no thread can be had, the calls are cut short instead.
  auto finished = std::async(std::launch::async | std::launch::deferred, [&] {
    server.Shutdown(std::chrono::system_clock::now() + options.drain_timeout);
  });
  while (!hurry && finished.wait_for(Duration(20)) == std::future_status::timeout) {
    desk.DropAbandoned();
    hurry = signals.WaitFor({}) || Clock::now() > deadline;
  }
  desk.Stop();
  grpc_server_cancel_all_calls(server.c_server());
  finished.wait();
}

}  // namespace

void Serve(const ServerOptions& options) {
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // So that the names in --listen resolve as they do for every other program.
  setenv("GRPC_DNS_RESOLVER", "native", /*replace=*/0);
  const int max_connections = RaiseDescriptorLimit();
  const Logging logging(options.log_level);
  LogUnknownVariables(options);

  const std::vector<std::string> addresses = FreeAddresses(options);
  const auto gatekeeper =
      std::make_shared<Gatekeeper>(options.security, addresses, options.operators);
  Telemetry telemetry;
  const Pipeline::Options pipeline_options = PipelineOptions(options);
  Pipeline pipeline(pipeline_options, telemetry);
  // Not sooner: a secret that was given in place of its file's name has been refused by now.
  LogSettings(options);
  FrontDesk desk(pipeline, telemetry, options.stores.memory_cache.bytes / kMemoShareOfMemory);
  Readiness readiness(pipeline, gatekeeper, telemetry);
  JobBuilds jobs(pipeline, pipeline_options.shared_store, options.stores.store_retry);
  TraceDesk traces(options, pipeline_options.shared_store, telemetry);
  const auto service = MakeService(*gatekeeper, desk, pipeline.cache(), jobs, traces, telemetry);
  const std::string fingerprint = StartWorkers(pipeline);

  std::vector<Listener> listeners;
  for (const std::string& address : addresses) {
    const auto on_refusal = [&telemetry](const Error& error) { telemetry.OnFailure({}, error); };
    listeners.push_back({address, gatekeeper->CredentialsFor(address, on_refusal)});
  }
  const auto server = Listen(listeners, *service, options.network_memory, max_connections);
  bool was_ready = true;
  bool draining = false;
  const auto tick = [&] {
    desk.DropAbandoned();
    const bool ready = readiness.Check() && !draining;
    telemetry.SetReady(ready);
    if (std::exchange(was_ready, ready) != ready) {
      server->GetHealthCheckService()->SetServingStatus(ready);
    }
  };
  tick();

  std::string banner;
  Telemetry::Endpoint metrics;
  if (!options.metrics.empty()) {
    metrics = telemetry.Expose(options.metrics, fingerprint, [&] {
      return Telemetry::Levels{pipeline.pool().options().workers,
                               pipeline.cache().compiles_in_flight(),
                               pipeline.pool().queue_depth(),
                               pipeline.cache().memory_bytes() + traces.cache().memory_bytes(),
                               CountClients(listeners),
                               max_connections};
    });
    banner = Format("metrics at http://{}:{}/metrics\n",
                    options.metrics.substr(0, options.metrics.rfind(':')), metrics.port);
  }
  for (const Listener& listener : listeners) {
    Log(Level::kInfo, "listening",
        {{"address", listener.BoundAddress()}, {"fingerprint", fingerprint}});
    banner += Format("listening on {}\n", listener.BoundAddress());
  }
  AwaitLog();
  std::cout << banner << std::flush;

  while (!signals.WaitFor(kTick)) tick();
  draining = true;
  tick();
  Drain(*server, desk, signals, options, tick);
  Log(Level::kInfo, "stopped");
}

}  // namespace kiln::server
