#include "kiln/client/link.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub_callback.h>

#include "kiln/rpc/transport.h"

namespace kiln::client {
namespace {

constexpr int kMaxResponseBytes = 1 << 30;
constexpr int kIdleMs = 60'000;
constexpr int kPingTimeoutMs = 600'000;
constexpr Duration kCheckAfter(1'000);
constexpr Duration kLongestCancel(100);
// Nothing comes back while a request is on its way, so an upload is given time at this rate.
constexpr size_t kSlowestUploadBytesPerMs = 16;
constexpr Duration kLongUpload(2'000);

grpc::ChannelArguments ArgumentsFor(const Route& route) {
  grpc::ChannelArguments arguments;
  if (!rpc::SocketPath(route.name)) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, route.name);
  arguments.SetMaxReceiveMessageSize(kMaxResponseBytes);
  arguments.SetInt(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, kIdleMs);
  // Watchdog judges a link. Pings only close, in the end, one that was given up in mid-write.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kIdleMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  arguments.SetInt(rpc::kPingTimeoutArgument, kPingTimeoutMs);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return arguments;
}

}  // namespace

Link::Link(Route route) : route_(std::move(route)) {
  grpc::ChannelArguments arguments = ArgumentsFor(route_);
  ListenForBytes(arguments, last_heard_);
  channel_ = grpc::CreateCustomChannel(route_.target, route_.credentials, arguments);
}

bool Link::is_connected() const { return channel_->GetState(false) == GRPC_CHANNEL_READY; }

Error Link::ErrorFrom(const grpc::Status& status) const {
  Error error = rpc::ToError(status);
  if (error.code() == ErrorCode::kInvalid) return error;
  const bool unavailable = status.error_code() == grpc::StatusCode::UNAVAILABLE;
  return {error.code(),
          Format("the server {} {}: {}{}", Quote(route_.name),
                 unavailable ? "is unavailable" : "failed", error.what(),
                 unavailable && !was_reached()
                     ? "; check that `kiln serve` listens there, with the same TLS settings"
                     : "")};
}

void Bell::Ring() {
  {
    const std::scoped_lock lock(mutex_);
    rung_ = true;
  }
  changed_.notify_one();
}

void Bell::Wait(Duration longest) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, longest, [this] { return rung_; });
  rung_ = false;
}

// It owns itself until gRPC is done with it, which a write to a dead link can put off for minutes.
class Call::Reactor : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  Reactor(std::shared_ptr<Link> link, std::shared_ptr<Bell> bell, Replies replies)
      : link_(std::move(link)), bell_(std::move(bell)), replies_(replies) {}

  void Start(std::shared_ptr<Reactor> self, const char* method, const std::string& request,
             const Headers& headers) {
    self_ = std::move(self);
    for (const auto& [name, value] : headers) context_.AddMetadata(name, value);
    context_.set_initial_metadata_corked(true);  // The headers leave with the request.
    const grpc::Slice bytes(request);
    request_ = grpc::ByteBuffer(&bytes, 1);
    grpc::GenericStubCallback(link_->channel())
        .PrepareBidiStreamingCall(&context_, method, {}, this);
    StartWriteLast(&request_, {});
    StartRead(&reply_);
    StartCall();
  }

  News Look() {
    const std::scoped_lock lock(mutex_);
    return {std::exchange(news_.replies, {}), news_.status};
  }

  bool AwaitEnd(Duration longest) {
    std::unique_lock lock(mutex_);
    if (news_.status || longest == Duration()) return news_.status.has_value();
    return ended_.wait_for(lock, longest, [this] { return news_.status.has_value(); });
  }

  void Cancel() { context_.TryCancel(); }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return;
    grpc::Slice bytes;
    if (reply_.TrySingleSlice(&bytes).ok() || reply_.DumpToSingleSlice(&bytes).ok()) {
      const std::scoped_lock lock(mutex_);
      news_.replies.emplace_back(bytes.begin(), bytes.end());
    }
    if (replies_ == Replies::kStream) bell_->Ring();
    StartRead(&reply_);
  }

  void OnDone(const grpc::Status& status) override {
    const std::shared_ptr<Reactor> self = std::move(self_);
    {
      const std::scoped_lock lock(mutex_);
      news_.status = rpc::BlameTransport(status);
    }
    ended_.notify_all();
    bell_->Ring();
  }

  const std::shared_ptr<Link> link_;
  const std::shared_ptr<Bell> bell_;
  const Replies replies_;
  std::shared_ptr<Reactor> self_;
  grpc::ClientContext context_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer reply_;
  std::mutex mutex_;
  std::condition_variable ended_;
  News news_;
};

Call::Call(std::shared_ptr<Link> link, const char* method, const std::string& request,
           const Headers& headers, std::shared_ptr<Bell> bell, Replies replies)
    : reactor_(std::make_shared<Reactor>(std::move(link), std::move(bell), replies)) {
  reactor_->Start(reactor_, method, request, headers);
}

Call::~Call() {
  if (has_ended()) return;
  reactor_->Cancel();
  reactor_->AwaitEnd(kLongestCancel);
}

Call::News Call::Look() { return reactor_->Look(); }

bool Call::has_ended() const { return reactor_->AwaitEnd({}); }

Watchdog::Watchdog(std::shared_ptr<Link> link, size_t request_bytes, std::shared_ptr<Bell> bell)
    : link_(std::move(link)),
      bell_(std::move(bell)),
      upload_time_(Duration(request_bytes / kSlowestUploadBytesPerMs)) {}

bool Watchdog::IsBroken() {
  if (check_ && check_->has_ended()) {
    // It queued behind what was left of the request.
    upload_time_ = std::min(upload_time_, 2 * (Clock::now() - check_start_));
    check_.reset();
  }
  if (!check_ && link_->was_reached() && silence() > kCheckAfter) {
    check_.emplace(link_, kHealthCheck, "", Headers(), bell_);
    check_start_ = Clock::now();
  }
  if (silence() > kLongestSilence && !link_->was_reached()) return true;
  if (silence() > kLongestSilence + upload_time_) return true;
  return upload_time_ > kLongUpload && silence() > kLongUpload && IsReplicaSilent();
}

// A stalled replica need not be given all the time of a long upload: another connection shows it.
bool Watchdog::IsReplicaSilent() {
  if (!second_link_) {
    second_link_ = std::make_shared<Link>(link_->route());
    second_check_.emplace(second_link_, kHealthCheck, "", Headers(), bell_);
    second_start_ = Clock::now();
  }
  return !second_check_->has_ended() && SilenceOf(*second_link_, second_start_) > kLongestSilence;
}

}  // namespace kiln::client
