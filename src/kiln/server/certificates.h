#pragma once

#include <ctime>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "kiln/rpc/options.h"

namespace grpc {
class ServerCredentials;
namespace experimental {
class InMemoryCertificateProvider;
}
}  // namespace grpc

namespace kiln::server {

// The server's certificate, and the authority that signs its clients'. A renewed file is checked
// before it is used, so a botched renewal leaves the old one in service. Thread-safe, but for one
// reloader at a time.
class Certificates {
 public:
  // Throws kInvalid unless the files are usable and valid today.
  explicit Certificates(SecurityOptions options);

  std::shared_ptr<grpc::ServerCredentials> ForGrpc() const;

  // Each reads its files again, for new connections. Returns what is wrong with them, or nothing.
  std::string ReloadIdentity();
  std::string ReloadAuthority();

  time_t identity_expiry() const;
  // Empty if there is none, or its file cannot be used now.
  std::optional<time_t> authority_expiry() const;

 private:
  using Provider = grpc::experimental::InMemoryCertificateProvider;

  const SecurityOptions options_;
  const std::shared_ptr<Provider> identity_;
  const std::shared_ptr<Provider> authority_;
  std::string identity_text_;  // As last given to gRPC.
  std::string authority_text_;

  mutable std::mutex mutex_;
  time_t identity_expiry_ = 0;
  std::optional<time_t> authority_expiry_;
};

}  // namespace kiln::server
