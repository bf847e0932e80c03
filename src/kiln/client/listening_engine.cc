#include "kiln/client/listening_engine.h"

#include <grpc/event_engine/event_engine.h>
#include <grpcpp/support/channel_arguments.h>

namespace kiln::client {
namespace {

namespace events = grpc_event_engine::experimental;
using events::EventEngine;
using OnStatus = absl::AnyInvocable<void(absl::Status)>;

class ListeningEndpoint : public EventEngine::Endpoint {
 public:
  ListeningEndpoint(std::unique_ptr<Endpoint> inner, std::shared_ptr<LastHeard> last_heard)
      : inner_(std::move(inner)), last_heard_(std::move(last_heard)) {}

  bool Read(OnStatus on_read, events::SliceBuffer* buffer, ReadArgs /*args*/) override {
    auto noted = [last_heard = last_heard_,
                  on_read = std::move(on_read)](absl::Status status) mutable {
      if (status.ok()) *last_heard = std::chrono::steady_clock::now();
      on_read(std::move(status));
    };
    // With gRPC's hint of how much it wants, a read would not end before all that had arrived.
    const bool done = inner_->Read(std::move(noted), buffer, {});
    if (done) *last_heard_ = std::chrono::steady_clock::now();
    return done;
  }

  bool Write(OnStatus on_writable, events::SliceBuffer* data, WriteArgs args) override {
    return inner_->Write(std::move(on_writable), data, std::move(args));
  }
  const EventEngine::ResolvedAddress& GetPeerAddress() const override {
    return inner_->GetPeerAddress();
  }
  const EventEngine::ResolvedAddress& GetLocalAddress() const override {
    return inner_->GetLocalAddress();
  }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override {
    return inner_->GetTelemetryInfo();
  }

 private:
  const std::unique_ptr<Endpoint> inner_;
  const std::shared_ptr<LastHeard> last_heard_;
};

// gRPC's own engine, but for the endpoints that it connects.
class ListeningEngine : public EventEngine {
 public:
  explicit ListeningEngine(std::shared_ptr<LastHeard> last_heard)
      : last_heard_(std::move(last_heard)) {}

  ConnectionHandle Connect(OnConnectCallback on_connect, const ResolvedAddress& address,
                           const events::EndpointConfig& config, events::MemoryAllocator allocator,
                           Duration timeout) override {
    auto wrap = [last_heard = last_heard_, on_connect = std::move(on_connect)](
                    absl::StatusOr<std::unique_ptr<Endpoint>> endpoint) mutable {
      if (!endpoint.ok()) return on_connect(std::move(endpoint));
      on_connect(std::make_unique<ListeningEndpoint>(*std::move(endpoint), last_heard));
    };
    return inner_->Connect(std::move(wrap), address, config, std::move(allocator), timeout);
  }

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback on_accept, OnStatus on_shutdown,
      const events::EndpointConfig& config,
      std::unique_ptr<events::MemoryAllocatorFactory> factory) override {
    return inner_->CreateListener(std::move(on_accept), std::move(on_shutdown), config,
                                  std::move(factory));
  }
  absl::StatusOr<std::unique_ptr<DNSResolver>> GetDNSResolver(
      const DNSResolver::ResolverOptions& options) override {
    return inner_->GetDNSResolver(options);
  }
  bool CancelConnect(ConnectionHandle handle) override { return inner_->CancelConnect(handle); }
  bool IsWorkerThread() override { return inner_->IsWorkerThread(); }
  void Run(Closure* closure) override { inner_->Run(closure); }
  void Run(absl::AnyInvocable<void()> closure) override { inner_->Run(std::move(closure)); }
  TaskHandle RunAfter(Duration when, Closure* closure) override {
    return inner_->RunAfter(when, closure);
  }
  TaskHandle RunAfter(Duration when, absl::AnyInvocable<void()> closure) override {
    return inner_->RunAfter(when, std::move(closure));
  }
  bool Cancel(TaskHandle handle) override { return inner_->Cancel(handle); }

 private:
  const std::shared_ptr<EventEngine> inner_ = events::GetDefaultEventEngine();
  const std::shared_ptr<LastHeard> last_heard_;
};

}  // namespace

void ListenForBytes(grpc::ChannelArguments& arguments, std::shared_ptr<LastHeard> last_heard) {
  std::shared_ptr<EventEngine> engine = std::make_shared<ListeningEngine>(std::move(last_heard));
  arguments.SetPointerWithVtable(GRPC_ARG_EVENT_ENGINE, &engine,
                                 events::grpc_event_engine_arg_vtable());
}

}  // namespace kiln::client
