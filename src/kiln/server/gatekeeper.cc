#include "kiln/server/gatekeeper.h"

#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/security/server_credentials.h>

#include <algorithm>

#include "kiln/cache/entry.h"
#include "kiln/rpc/transport.h"

namespace kiln::server {
namespace {

constexpr size_t kMaxNameBytes = 64;

std::string_view ViewOf(const grpc::string_ref& text) { return {text.data(), text.size()}; }

// gRPC reads a call's whole request before the service sees it, but asks this first.
class HeaderCheck : public grpc::AuthMetadataProcessor {
 public:
  HeaderCheck(const Gatekeeper& gatekeeper, std::function<void(const Error&)> on_refusal)
      : gatekeeper_(gatekeeper), on_refusal_(std::move(on_refusal)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& headers, grpc::AuthContext* connection,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto header = [&](const char* name) {
      const auto found = headers.find(name);
      return found == headers.end() ? std::nullopt : std::optional(ViewOf(found->second));
    };
    // Health and reflection are open to all.
    if (header(":path").value_or("").starts_with("/grpc.")) return grpc::Status::OK;
    try {
      gatekeeper_.TeamOf(header(rpc::kAuthorizationHeader), connection);
      return grpc::Status::OK;
    } catch (const Error& error) {
      on_refusal_(error);
      return rpc::ToStatus(error);
    }
  }

 private:
  const Gatekeeper& gatekeeper_;
  const std::function<void(const Error&)> on_refusal_;
};

// Empty if the client showed no certificate. The handshake verifies any that it is shown.
std::optional<std::string> CertificateName(const grpc::AuthContext* connection) {
  if (connection == nullptr ||
      connection->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty()) {
    return std::nullopt;
  }
  auto names = connection->FindPropertyValues(GRPC_X509_CN_PROPERTY_NAME);
  if (names.empty()) names = connection->FindPropertyValues(GRPC_X509_SAN_PROPERTY_NAME);
  std::string name(names.empty() ? "" : ViewOf(names[0]).substr(0, kMaxNameBytes));
  std::ranges::replace_if(name, [](char c) { return c < ' ' || c > '~'; }, '?');
  return name;
}

bool IsOnSocket(const std::string& peer) { return peer.starts_with("unix:"); }

Digest Owner(std::string kind, std::string_view credential = {}) {
  return Sha256(kind.append("\n").append(credential));
}
Digest OwnerOfToken(const Digest& token) { return Owner("token", BytesOf(token)); }
Digest OwnerOfSocket() { return Owner("socket"); }

}  // namespace

Gatekeeper::Gatekeeper(const SecurityOptions& options, const std::vector<std::string>& addresses,
                       std::vector<std::string> operators)
    : operators_(std::move(operators)) {
  const auto tcp =
      std::ranges::find_if_not(addresses, [](auto& a) { return rpc::SocketPath(a).has_value(); });
  if (tcp != addresses.end()) {
    const bool has_identity = !options.tls_cert.empty() || !options.tls_key.empty();
    checks_certificates_ = !options.tls_ca.empty();
    if (!options.insecure &&
        !(has_identity && (checks_certificates_ || !options.token_file.empty()))) {
      Invalid(
          "listening on {} needs --tls-cert and --tls-key, with --token-file or --tls-ca; or else "
          "--insecure",
          Quote(*tcp));
    }
    if (has_identity || checks_certificates_) certificates_.emplace(options);
  }
  if (!options.token_file.empty()) tokens_.emplace(options.token_file);
}

std::shared_ptr<grpc::ServerCredentials> Gatekeeper::CredentialsFor(
    const std::string& address, std::function<void(const Error&)> on_refusal) const {
  if (rpc::SocketPath(address) || !certificates_) return grpc::InsecureServerCredentials();
  auto credentials = certificates_->ForGrpc();
  if (tokens_) {
    credentials->SetAuthMetadataProcessor(
        std::make_shared<HeaderCheck>(*this, std::move(on_refusal)));
  }
  return credentials;
}

// Without tokens, the handshake or the socket's permissions have already decided.
std::string Gatekeeper::TeamOf(std::optional<std::string_view> authorization,
                               const grpc::AuthContext* connection) const {
  const bool has_token = tokens_ && authorization;
  if (has_token) {
    if (!authorization->starts_with(rpc::kBearer)) {
      Fail(ErrorCode::kDenied, "the token is wrong: it must follow {}", Quote(rpc::kBearer));
    }
    std::string name = tokens_->NameOf(authorization->substr(rpc::kBearer.size()));
    if (!name.empty()) return name;
  }
  const auto name = checks_certificates_ ? CertificateName(connection) : std::nullopt;
  if (!has_token && name && !HasAuthority()) {
    Fail(ErrorCode::kUnavailable, "the server cannot use its --tls-ca file");
  }
  if (!has_token && !name && tokens_)
    Fail(ErrorCode::kDenied, "it needs a token; pass --token-file");
  return name && !name->empty() && HasAuthority() ? *name : kDefaultTeam;
}

// Whoever can reach the Unix socket could as well stop the server.
void Gatekeeper::CheckOperator(const std::string& team, const std::string& peer) const {
  if (!checks_callers() || IsOnSocket(peer) || std::ranges::count(operators_, team) > 0) {
    return;
  }
  Fail(ErrorCode::kDenied,
       "the team {} may not purge; the server names those who may in --operator", Quote(team));
}

Digest Gatekeeper::OwnerOf(std::optional<std::string_view> authorization,
                           const grpc::AuthContext* connection, const std::string& peer) const {
  if (tokens_ && authorization) {
    return OwnerOfToken(Sha256(authorization->substr(rpc::kBearer.size())));
  }
  if (checks_certificates_ && connection != nullptr) {
    const auto shown = connection->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME);
    if (!shown.empty()) return Owner("certificate", ViewOf(shown[0]));
  }
  return IsOnSocket(peer) ? OwnerOfSocket() : Strangers();
}

Digest Gatekeeper::Strangers() { return Owner("strangers"); }

std::vector<Digest> Gatekeeper::KnownOwners() const {
  std::vector<Digest> owners{OwnerOfSocket(), Strangers()};
  if (tokens_) std::ranges::transform(tokens_->digests(), std::back_inserter(owners), OwnerOfToken);
  return owners;
}

Gatekeeper::Flaws Gatekeeper::Reload() {
  Flaws flaws;
  if (tokens_) flaws["token-file"] = tokens_->Reload();
  if (certificates_) flaws["tls-cert"] = certificates_->ReloadIdentity();
  if (checks_certificates_) flaws["tls-ca"] = certificates_->ReloadAuthority();
  return flaws;
}

bool Gatekeeper::HasAuthority() const {
  return checks_certificates_ && certificates_->authority_expiry().value_or(0) > std::time(nullptr);
}

std::string Gatekeeper::Trouble() const {
  if (certificates_ && certificates_->identity_expiry() <= std::time(nullptr)) {
    return "the certificate in --tls-cert has expired";
  }
  if (!checks_callers() || (tokens_ && tokens_->readable()) || HasAuthority()) return {};
  return tokens_ ? "--token-file cannot be read" : "--tls-ca cannot be used, or has expired";
}

std::map<std::string_view, time_t> Gatekeeper::Expiries() const {
  std::map<std::string_view, time_t> expiries;
  if (!certificates_) return expiries;
  expiries["tls-cert"] = certificates_->identity_expiry();
  if (const auto expiry = certificates_->authority_expiry()) expiries["tls-ca"] = *expiry;
  return expiries;
}

}  // namespace kiln::server
