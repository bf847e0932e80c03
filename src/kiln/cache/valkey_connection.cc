#include "kiln/cache/valkey_connection.h"

#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <vector>

#include "kiln/cache/store.h"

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

size_t CheckTransfer(ssize_t transferred) {
  if (transferred > 0) return transferred;
  const bool silent = transferred < 0 && errno == EAGAIN;
  ERR_clear_error();
  Fail(ErrorCode::kUnavailable, "Valkey: {}", silent ? "no answer" : "the connection ended");
}

}  // namespace

ValkeyConnection::ValkeyConnection(const ValkeyEndpoint& endpoint, std::atomic<uint64_t>& received)
    : received_(&received), context_(nullptr, redisFree), tls_(nullptr, SSL_free) {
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
}

// We move the bytes ourselves, since packaged builds of hiredis lack its TLS library.
void ValkeyConnection::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto size = static_cast<int>(std::min<size_t>(bytes.size(), INT_MAX));
    bytes.remove_prefix(CheckTransfer(tls_ ? SSL_write(tls_.get(), bytes.data(), size)
                                           : write(context_->fd, bytes.data(), size)));
  }
}

void* ValkeyConnection::ReadReply() {
  void* reply = nullptr;
  while (redisReaderGetReply(context_->reader, &reply) == REDIS_OK) {
    if (reply != nullptr) return reply;
    char block[1 << 14];
    const size_t got = CheckTransfer(tls_ ? SSL_read(tls_.get(), block, sizeof block)
                                          : read(context_->fd, block, sizeof block));
    *received_ += got;
    if (redisReaderFeed(context_->reader, block, got) != REDIS_OK) break;
  }
  Fail(ErrorCode::kUnavailable, "Valkey: {}", Quote(context_->reader->errstr));
}

std::optional<std::string> ValkeyConnection::Run(std::initializer_list<std::string_view> command) {
  std::vector<const char*> words;
  std::vector<size_t> lengths;
  for (const std::string_view word : command) {
    words.push_back(word.data());
    lengths.push_back(word.size());
  }
  char* request = nullptr;
  const long long size = redisFormatCommandArgv(&request, static_cast<int>(words.size()),
                                                words.data(), lengths.data());
  if (size < 0) throw std::bad_alloc();
  const std::unique_ptr<char, void (*)(char*)> owner(request, redisFreeCommand);
  Write({request, static_cast<size_t>(size)});
  const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(ReadReply()),
                                                           freeReplyObject);
  if (reply->type == REDIS_REPLY_NIL) return std::nullopt;
  if (reply->type == REDIS_REPLY_INTEGER) return std::to_string(reply->integer);
  std::string text(reply->str == nullptr ? "" : reply->str, reply->len);
  if (reply->type != REDIS_REPLY_ERROR) return text;
  if (text.starts_with("WRONGTYPE")) throw BadEntry(Format("Valkey: {}", Quote(text)));
  // An error can echo its command's arguments, which here hold the password.
  if (*command.begin() == "AUTH") Fail(ErrorCode::kUnavailable, "Valkey refused the password");
  Fail(ErrorCode::kUnavailable, "Valkey: {}", Quote(text));
}

}  // namespace kiln
