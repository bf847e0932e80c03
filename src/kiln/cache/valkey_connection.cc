#include "kiln/cache/valkey_connection.h"

#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <vector>

#include "kiln/base/error.h"

namespace kiln {
namespace {

constexpr timeval kSocketTimeout{.tv_sec = 1};

[[noreturn]] void FailTls(const SSL* tls) {
  const long verdict = tls == nullptr ? X509_V_OK : SSL_get_verify_result(tls);
  const char* reason = verdict == X509_V_OK ? ERR_reason_error_string(ERR_get_error())
                                            : X509_verify_cert_error_string(verdict);
  ERR_clear_error();
  Fail(ErrorCode::kUnavailable, "TLS to Valkey failed: {}", reason ? reason : "no answer");
}

ssize_t CheckTransfer(redisContext* context, int transferred) {
  if (transferred > 0) return transferred;
  ERR_clear_error();
  context->err = REDIS_ERR_IO;
  std::snprintf(context->errstr, sizeof context->errstr, "the TLS connection ended");
  return -1;
}

ssize_t ReadTls(redisContext* context, char* buffer, size_t capacity) {
  auto* tls = static_cast<SSL*>(context->privdata);
  return CheckTransfer(context, SSL_read(tls, buffer, static_cast<int>(capacity)));
}

ssize_t WriteTls(redisContext* context, std::string_view bytes) {
  auto* tls = static_cast<SSL*>(context->privdata);
  const auto size = static_cast<int>(std::min<size_t>(bytes.size(), INT_MAX));
  return CheckTransfer(context, SSL_write(tls, bytes.data(), size));
}

// Packaged builds of hiredis lack its TLS library, so this carries its bytes through OpenSSL.
void* RunOverTls(redisContext* context, int count, const char** words, const size_t* lengths) {
  char* request = nullptr;
  const long long size = redisFormatCommandArgv(&request, count, words, lengths);
  const std::unique_ptr<char, void (*)(char*)> owner(request, redisFreeCommand);
  if (size < 0 || WriteTls(context, {request, static_cast<size_t>(size)}) != size) return nullptr;

  void* reply = nullptr;
  while (redisGetReplyFromReader(context, &reply) == REDIS_OK && reply == nullptr) {
    char block[1 << 14];
    const ssize_t got = ReadTls(context, block, sizeof block);
    if (got < 0 || redisReaderFeed(context->reader, block, got) != REDIS_OK) break;
  }
  return reply;
}

}  // namespace

ValkeyConnection::ValkeyConnection(const ValkeyEndpoint& endpoint)
    : context_(nullptr, redisFree), tls_(nullptr, SSL_free) {
  redisOptions options{};
  REDIS_OPTIONS_SET_TCP(&options, endpoint.host.c_str(), endpoint.port);
  options.connect_timeout = &kSocketTimeout;
  options.command_timeout = &kSocketTimeout;
  context_.reset(redisConnectWithOptions(&options));
  if (!context_ || context_->err != 0) {
    Fail(ErrorCode::kUnavailable, "cannot connect to Valkey at {}:{}: {}", endpoint.host,
         endpoint.port, context_ ? context_->errstr : "out of memory");
  }
  fcntl(context_->fd, F_SETFD, FD_CLOEXEC);
  if (endpoint.tls) StartTls(endpoint);
}

// Each connection reads the files afresh, so renewed certificates need no restart.
void ValkeyConnection::StartTls(const ValkeyEndpoint& endpoint) {
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> owner(SSL_CTX_new(TLS_client_method()),
                                                           SSL_CTX_free);
  SSL_CTX* settings = owner.get();
  if (settings == nullptr) FailTls(nullptr);
  SSL_CTX_set_min_proto_version(settings, TLS1_2_VERSION);
  SSL_CTX_set_verify(settings, SSL_VERIFY_PEER, nullptr);
  const int trusted = endpoint.ca_file.empty()
                          ? SSL_CTX_set_default_verify_paths(settings)
                          : SSL_CTX_load_verify_file(settings, endpoint.ca_file.c_str());
  if (trusted != 1) FailTls(nullptr);
  if (!endpoint.cert_file.empty() &&
      (SSL_CTX_use_certificate_chain_file(settings, endpoint.cert_file.c_str()) != 1 ||
       SSL_CTX_use_PrivateKey_file(settings, endpoint.key_file.c_str(), SSL_FILETYPE_PEM) != 1)) {
    FailTls(nullptr);
  }

  tls_.reset(SSL_new(settings));
  SSL* tls = tls_.get();
  const char* host = endpoint.host.c_str();
  if (tls == nullptr || SSL_set1_host(tls, host) != 1 || SSL_set_tlsext_host_name(tls, host) != 1 ||
      SSL_set_fd(tls, context_->fd) != 1 || SSL_connect(tls) != 1) {
    FailTls(tls);
  }
  context_->privdata = tls;
}

std::optional<std::string> ValkeyConnection::Run(std::initializer_list<std::string_view> command) {
  std::vector<const char*> words;
  std::vector<size_t> lengths;
  for (const std::string_view word : command) {
    words.push_back(word.data());
    lengths.push_back(word.size());
  }
  const auto run = tls_ ? RunOverTls : redisCommandArgv;
  void* raw = run(context_.get(), static_cast<int>(words.size()), words.data(), lengths.data());
  const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(raw),
                                                           freeReplyObject);
  if (!reply) Fail(ErrorCode::kUnavailable, "Valkey: {}", std::string_view(context_->errstr));
  if (reply->type == REDIS_REPLY_NIL) return std::nullopt;
  if (reply->type == REDIS_REPLY_INTEGER) return std::to_string(reply->integer);
  std::string text(reply->str == nullptr ? "" : reply->str, reply->len);
  if (reply->type != REDIS_REPLY_ERROR) return text;
  // An error can echo its command's arguments, which here hold the password.
  if (*command.begin() == "AUTH") Fail(ErrorCode::kUnavailable, "Valkey refused the password");
  Fail(ErrorCode::kUnavailable, "Valkey: {}", Quote(text));
}

}  // namespace kiln
