#pragma once

#include <grpcpp/support/status.h>

#include <memory>
#include <optional>
#include <string>

#include "kiln/base/error.h"
#include "kiln/rpc/options.h"

namespace grpc {
class ChannelCredentials;
}  // namespace grpc

// What both ends of a connection must agree on.
namespace kiln::rpc {

inline constexpr const char* kAuthorizationHeader = "authorization";
inline constexpr std::string_view kBearer = "Bearer ";
inline constexpr const char* kClientHeader = "kiln-client";
inline constexpr const char* kWarmHeader = "kiln-warm";

// The server allows pings at this period, which the clients of release 0.1 send during a call.
inline constexpr int kKeepaliveMs = 4'000;
// gRPC has no macro for it, and its default of a minute also governs keepalive pings.
inline constexpr const char* kPingTimeoutArgument = "grpc.http2.ping_timeout_ms";

grpc::Status ToStatus(const Error& error);
Error ToError(const grpc::Status& status);
inline grpc::Status Unavailable(const std::string& message) {
  return {grpc::StatusCode::UNAVAILABLE, message};
}
// For the status of a whole call. Unless ToStatus made it, it is no verdict on the graph.
grpc::Status BlameTransport(const grpc::Status& status);

// The path in unix:PATH, or empty for HOST:PORT. Anything else throws kInvalid.
std::optional<std::string> SocketPath(const std::string& address);

// They read their files again when those change. Throws kInvalid if the files are not usable.
std::shared_ptr<grpc::ChannelCredentials> ClientCredentials(const std::string& address,
                                                            const SecurityOptions& options);

}  // namespace kiln::rpc
