#include "kiln/rpc/transport.h"

#include <grpcpp/security/credentials.h>
#include <openssl/ssl.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <sstream>

namespace kiln::rpc {
namespace {

using grpc::StatusCode;
using grpc::experimental::FileWatcherCertificateProvider;

constexpr unsigned kReloadSeconds = 1;

// A google.rpc.Status with the code INTERNAL. gRPC gives that code for a proxy's reset too, but
// with no details.
constexpr const char* kVerdictDetails = "\x08\x0d";

// The first row for a code is the one that is sent.
constexpr auto kStatuses = std::to_array<std::pair<ErrorCode, StatusCode>>({
    {ErrorCode::kInvalid, StatusCode::INVALID_ARGUMENT},
    {ErrorCode::kIncompatible, StatusCode::FAILED_PRECONDITION},
    {ErrorCode::kIncompatible, StatusCode::UNIMPLEMENTED},
    {ErrorCode::kBusy, StatusCode::RESOURCE_EXHAUSTED},
    {ErrorCode::kUnavailable, StatusCode::UNAVAILABLE},
    {ErrorCode::kUnavailable, StatusCode::CANCELLED},
    {ErrorCode::kUnavailable, StatusCode::DEADLINE_EXCEEDED},
    {ErrorCode::kUnavailable, StatusCode::UNKNOWN},
    {ErrorCode::kDenied, StatusCode::UNAUTHENTICATED},
    {ErrorCode::kDenied, StatusCode::PERMISSION_DENIED},
});

// gRPC's watcher only logs a file that it cannot read, and then fails every handshake.
void CheckPem(std::string_view flag, const std::string& path) {
  // The message below would show a private key.
  if (path.find("-----BEGIN ") != std::string::npos) {
    Invalid("{} takes the path of a PEM file, not its text", flag);
  }
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  if (text.view().find("-----BEGIN ") == std::string::npos) {
    Invalid("{}: {} is not a readable PEM file", flag, Quote(path));
  }
}

void CheckKeyPair(const SecurityOptions& options) {
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> tls(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(tls.get(),
                                [](char*, int, int, void*) { return -1; });  // No prompt.
  if (SSL_CTX_use_certificate_chain_file(tls.get(), options.tls_cert.c_str()) != 1 ||
      SSL_CTX_use_PrivateKey_file(tls.get(), options.tls_key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(tls.get()) != 1) {
    Invalid("--tls-cert {} and --tls-key {} are not a certificate and its key, unencrypted",
            Quote(options.tls_cert), Quote(options.tls_key));
  }
}

std::shared_ptr<FileWatcherCertificateProvider> WatchIdentity(const SecurityOptions& options) {
  if (options.tls_cert.empty() || options.tls_key.empty()) {
    Invalid("--tls-cert and --tls-key go together");
  }
  CheckPem("--tls-cert", options.tls_cert);
  CheckPem("--tls-key", options.tls_key);
  CheckKeyPair(options);
  return std::make_shared<FileWatcherCertificateProvider>(options.tls_key, options.tls_cert,
                                                          kReloadSeconds);
}

std::shared_ptr<FileWatcherCertificateProvider> WatchAuthority(const SecurityOptions& options) {
  CheckPem("--tls-ca", options.tls_ca);
  return std::make_shared<FileWatcherCertificateProvider>(options.tls_ca, kReloadSeconds);
}

bool HasIdentity(const SecurityOptions& options) {
  return !options.tls_cert.empty() || !options.tls_key.empty();
}

}  // namespace

grpc::Status ToStatus(const Error& error) {
  const auto* row = std::ranges::find(kStatuses, error.code(), [](auto row) { return row.first; });
  // The message travels in a header, and a client drops the call if that passes 8 KiB.
  const std::string message(std::string_view(error.what()).substr(0, 2000));
  if (row == kStatuses.end()) return {StatusCode::INTERNAL, message, kVerdictDetails};
  return {row->second, message};
}

Error ToError(const grpc::Status& status) {
  const auto* row =
      std::ranges::find(kStatuses, status.error_code(), [](auto row) { return row.second; });
  return {row == kStatuses.end() ? ErrorCode::kInternal : row->first, status.error_message()};
}

grpc::Status BlameTransport(const grpc::Status& status) {
  if (status.ok() || status.error_details() == kVerdictDetails) return status;
  return ToError(status).code() == ErrorCode::kInternal ? Unavailable(status.error_message())
                                                        : status;
}

std::optional<std::string> SocketPath(const std::string& address) {
  if (address.starts_with("unix:")) {
    std::string path = address.substr(address.starts_with("unix:///") ? 7 : 5);
    if (path.empty() || path.size() >= sizeof(sockaddr_un::sun_path)) {
      Invalid("the socket path in {} must have 1 to {} bytes", Quote(address),
              sizeof(sockaddr_un::sun_path) - 1);
    }
    return path;
  }
  // Every other message quotes the address, and would show the password.
  if (address.find('@') != std::string::npos) {
    Invalid("an address has no user or password: write HOST:PORT, and pass --token-file");
  }
  const size_t colon = address.rfind(':');
  const char* end = address.data() + address.size();
  uint16_t port = 0;
  if (colon == 0 || colon == std::string::npos || address.find('/') != std::string::npos ||
      std::from_chars(&address[colon + 1], end, port) != std::from_chars_result{end, {}}) {
    Invalid("{} is not an address: write HOST:PORT or unix:PATH", Quote(address));
  }
  return std::nullopt;
}

std::shared_ptr<grpc::ChannelCredentials> ClientCredentials(const std::string& address,
                                                            const SecurityOptions& options) {
  const bool plaintext = options.insecure && options.tls_ca.empty() && !HasIdentity(options);
  if (SocketPath(address) || plaintext) return grpc::InsecureChannelCredentials();
  grpc::experimental::TlsChannelCredentialsOptions tls;
  if (!options.tls_ca.empty()) tls.set_root_certificate_provider(WatchAuthority(options));
  if (HasIdentity(options)) tls.set_identity_certificate_provider(WatchIdentity(options));
  return grpc::experimental::TlsCredentials(tls);
}

}  // namespace kiln::rpc
