#pragma once

#include <grpcpp/support/status.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/cache/task_runner.h"
#include "kiln/client/listening_engine.h"

namespace grpc {
class Channel;
class ChannelCredentials;
}  // namespace grpc

namespace kiln::client {

// A link that owes an answer and brings no byte for this long is broken.
inline constexpr Duration kLongestSilence(5'000);

inline constexpr const char* kHealthCheck = "/grpc.health.v1.Health/Check";
// gRPC ships no health.proto. The request is empty, and this answer is `status: SERVING`.
inline constexpr std::string_view kServing = "\x08\x01";

// How to reach one replica.
struct Route {
  std::string name;    // As the user wrote it. The replica's certificate must bear its host.
  std::string target;  // In gRPC's notation, with nothing left to resolve.
  std::shared_ptr<grpc::ChannelCredentials> credentials;
};

// One connection, made when it is first used.
class Link {
 public:
  explicit Link(Route route);

  const Route& route() const { return route_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  Clock::time_point last_heard() const { return *last_heard_; }
  bool is_connected() const;
  bool was_reached() const { return last_heard() != Clock::time_point(); }
  Clock::duration age() const { return Clock::now() - made_at_; }

  // A bad graph reads the same with a server as without one. Other errors say which server.
  Error ErrorFrom(const grpc::Status& status) const;

 private:
  const Route route_;
  const Clock::time_point made_at_ = Clock::now();
  const std::shared_ptr<LastHeard> last_heard_ = std::make_shared<LastHeard>();
  std::shared_ptr<grpc::Channel> channel_;
};

// Lets one thread wait for news of several calls.
class Bell {
 public:
  void Ring();
  // Returns at once if it has rung since the last wait.
  void Wait(Duration longest);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

using Headers = std::vector<std::pair<std::string, std::string>>;

// One request and its replies, as bytes. Nothing here blocks, and destruction cancels it.
class Call {
 public:
  enum class Replies : uint8_t { kOne, kStream };

  Call(std::shared_ptr<Link> link, const char* method, const std::string& request,
       const Headers& headers, std::shared_ptr<Bell> bell, Replies replies = Replies::kOne);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  struct News {
    std::vector<std::string> replies;    // Since the last look.
    std::optional<grpc::Status> status;  // Once it has ended.
  };
  News Look();
  bool has_ended() const;

 private:
  class Reactor;
  std::shared_ptr<Reactor> reactor_;
};

// Tells a replica that is slow to compile, or a link that is slow to carry, from one that is
// broken. It keeps a health check under way beside a long call, so that a live link has bytes to
// bring.
class Watchdog {
 public:
  Watchdog(std::shared_ptr<Link> link, size_t request_bytes, std::shared_ptr<Bell> bell);

  // Call it several times a second.
  bool IsBroken();
  Clock::duration silence() const { return SilenceOf(*link_, start_); }

 private:
  static Clock::duration SilenceOf(const Link& link, Clock::time_point start) {
    return Clock::now() - std::max(start, link.last_heard());
  }
  bool IsReplicaSilent();

  const std::shared_ptr<Link> link_;
  const std::shared_ptr<Bell> bell_;
  const Clock::time_point start_ = Clock::now();
  Clock::duration upload_time_;  // What the request may yet need to arrive.
  std::optional<Call> check_;
  Clock::time_point check_start_;
  std::shared_ptr<Link> second_link_;
  std::optional<Call> second_check_;
  Clock::time_point second_start_;
};

}  // namespace kiln::client
