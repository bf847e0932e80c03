#pragma once

#include <functional>

#include "kiln/client/replicas.h"

namespace kiln::client {

// What a caller wants of the service. Several attempts at it may be under way at once.
class Errand {
 public:
  virtual ~Errand() = default;

  // How many answers are still owed.
  virtual size_t left() const = 0;
  // If not, its caller may have none, and so cannot survey the replicas.
  virtual bool needs_credentials() const { return true; }
  // If not, a replica that is busy counts as one that failed.
  virtual bool waits_for_room() const { return true; }

  struct Request {
    const char* method = nullptr;
    std::string bytes;
    // Takes a reply. Returns why a part of it is no answer, if so.
    std::function<std::optional<Error>(const Link&, const std::string& reply)> take;
    Call::Replies replies = Call::Replies::kOne;
    Headers headers;
  };
  // For all that is still owed.
  virtual Request NextRequest() = 0;
};

struct Failure {
  Error error;
  Census census;  // The last one taken.
};

// Called several times a second, with whether all has gone well so far.
using OnWait = std::function<void(bool healthy)>;

// Takes an errand from replica to replica of the pinned build until it is done. A replica that is
// slow gets company, and one that is broken gets a successor. It gives up at an error that is
// final, after `connect_timeout` of failures, or after `timeout` with no answer.
std::optional<Failure> Exchange(Errand& errand, Replicas& replicas, const std::string& pin,
                                const ClientOptions& options, const OnWait& on_wait = {});

// The error in a status. A server that is older than we are may refuse a good graph, so that is
// kIncompatible and not kInvalid.
Error Verdict(Replicas& replicas, const Link& link, const grpc::Status& status);

}  // namespace kiln::client
