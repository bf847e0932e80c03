#include "kiln/server/certificates.h"

#include <grpcpp/security/server_credentials.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/cache/secret_file.h"

namespace kiln::server {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> StreamOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

int NoPrompt(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*user*/) { return -1; }

std::string ReadPem(std::string_view flag, const std::string& path) {
  try {
    return ReadCredentials(path);
  } catch (const Error& error) {
    Invalid("{}: {} is not a readable PEM file: {}", flag, Quote(path), error.what());
  }
}

// Never empty.
std::vector<Owned<X509>> ParseChain(std::string_view flag, const std::string& pem) {
  std::vector<Owned<X509>> chain;
  const Owned<BIO> stream = StreamOf(pem);
  ERR_clear_error();
  while (X509* certificate = PEM_read_bio_X509(stream.get(), nullptr, NoPrompt, nullptr)) {
    chain.emplace_back(certificate, X509_free);
  }
  const bool whole = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  ERR_clear_error();
  if (chain.empty() || !whole) Invalid("{} is not a whole PEM file of certificates", flag);
  return chain;
}

time_t TimeOf(const ASN1_TIME* time) {
  tm parts{};
  return ASN1_TIME_to_tm(time, &parts) == 1 ? timegm(&parts) : 0;
}

time_t ExpiryOf(const Owned<X509>& certificate) {
  return TimeOf(X509_get0_notAfter(certificate.get()));
}

std::string DateOf(time_t time) {
  return Format("{:%F %T} UTC", std::chrono::sys_seconds(std::chrono::seconds(time)));
}

void CheckNotExpired(std::string_view flag, time_t expiry) {
  if (expiry <= std::time(nullptr)) Invalid("{} expired on {}; renew it", flag, DateOf(expiry));
}

// A certificate is no good once its issuer has expired. Those further up do not count, since they
// may be spare paths to an authority that clients trust already.
time_t ExpiryOfChain(const std::vector<Owned<X509>>& chain) {
  std::optional<time_t> issuer;
  for (const Owned<X509>& other : chain) {
    if (X509_check_issued(other.get(), chain[0].get()) == X509_V_OK) {
      issuer = std::max(issuer.value_or(0), ExpiryOf(other));
    }
  }
  return std::min(ExpiryOf(chain[0]), issuer.value_or(ExpiryOf(chain[0])));
}

// Returns when the certificate expires.
time_t CheckIdentity(const std::string& chain_pem, const std::string& key_pem) {
  const std::vector<Owned<X509>> chain = ParseChain("--tls-cert", chain_pem);
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(StreamOf(key_pem).get(), nullptr, NoPrompt, nullptr), EVP_PKEY_free);
  const bool matches = key && X509_check_private_key(chain[0].get(), key.get()) == 1;
  ERR_clear_error();
  if (!matches) Invalid("--tls-cert and --tls-key are not a certificate and its key, unencrypted");
  const time_t start = TimeOf(X509_get0_notBefore(chain[0].get()));
  if (start > std::time(nullptr)) {
    Invalid("--tls-cert is not valid until {}; is this machine's clock right?", DateOf(start));
  }
  const time_t expiry = ExpiryOfChain(chain);
  CheckNotExpired(expiry < ExpiryOf(chain[0]) ? "the issuer in --tls-cert" : "--tls-cert", expiry);
  return expiry;
}

void CheckAccepted(std::string_view flag, const absl::Status& status) {
  if (!status.ok()) Invalid("{}: {}", flag, std::string(status.message()));
}

}  // namespace

Certificates::Certificates(SecurityOptions options)
    : options_(std::move(options)),
      identity_(std::make_shared<Provider>()),
      authority_(options_.tls_ca.empty() ? nullptr : std::make_shared<Provider>()) {
  if (options_.tls_cert.empty() || options_.tls_key.empty()) {
    Invalid("--tls-cert and --tls-key go together");
  }
  for (const std::string& flaw : {ReloadIdentity(), ReloadAuthority()}) {
    if (!flaw.empty()) Invalid("{}", flaw);
  }
}

std::shared_ptr<grpc::ServerCredentials> Certificates::ForGrpc() const {
  auto tls = grpc::experimental::TlsServerCredentialsOptions::Create(identity_);
  KILN_CHECK(tls.ok());
  if (authority_) {
    tls->set_root_certificate_provider(authority_);
    tls->set_cert_request_type(options_.token_file.empty()
                                   ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                   : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(*tls);
}

std::string Certificates::ReloadIdentity() try {
  const std::string chain = ReadPem("--tls-cert", options_.tls_cert);
  const std::string key = ReadPem("--tls-key", options_.tls_key);
  if (!identity_text_.empty() && chain + key == identity_text_) return {};
  const time_t expiry = CheckIdentity(chain, key);
  const std::vector<grpc::experimental::IdentityKeyOrSignerCertPair> pairs{{key, chain}};
  CheckAccepted("--tls-cert", identity_->UpdateIdentityKeyCertPair(pairs));
  identity_text_ = chain + key;
  const std::scoped_lock lock(mutex_);
  identity_expiry_ = expiry;
  return {};
} catch (const Error& error) {
  return error.what();
}

std::string Certificates::ReloadAuthority() try {
  if (!authority_) return {};
  const std::string pem = ReadPem("--tls-ca", options_.tls_ca);
  if (authority_expiry() && pem == authority_text_) return {};
  // While one authority replaces another, the file holds both.
  time_t expiry = 0;
  for (const Owned<X509>& one : ParseChain("--tls-ca", pem))
    expiry = std::max(expiry, ExpiryOf(one));
  CheckNotExpired("--tls-ca", expiry);
  CheckAccepted("--tls-ca", authority_->UpdateRoot(pem));
  authority_text_ = pem;
  const std::scoped_lock lock(mutex_);
  authority_expiry_ = expiry;
  return {};
} catch (const Error& error) {
  const std::scoped_lock lock(mutex_);
  authority_expiry_.reset();
  return error.what();
}

time_t Certificates::identity_expiry() const {
  const std::scoped_lock lock(mutex_);
  return identity_expiry_;
}

std::optional<time_t> Certificates::authority_expiry() const {
  const std::scoped_lock lock(mutex_);
  return authority_expiry_;
}

}  // namespace kiln::server
