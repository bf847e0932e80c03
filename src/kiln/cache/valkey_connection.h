#pragma once

#include <atomic>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct redisContext;
struct ssl_st;

namespace kiln {

struct ValkeyEndpoint {
  std::string host;
  int port = 6379;
  bool tls = false;
  std::string ca_file;  // Empty trusts the system's authorities.
  std::string cert_file;
  std::string key_file;
};

// A blocking connection, for one thread at a time. Every failure throws kUnavailable, and after one
// the connection must be dropped. The process must ignore SIGPIPE.
class ValkeyConnection {
 public:
  // It adds to `received` as bytes arrive.
  ValkeyConnection(const ValkeyEndpoint& endpoint, std::atomic<uint64_t>& received);

  // The reply as text, or empty for a nil.
  std::optional<std::string> Run(std::initializer_list<std::string_view> command);

 private:
  void StartTls(const ValkeyEndpoint& endpoint);
  void Write(std::string_view bytes);
  void* ReadReply();

  std::atomic<uint64_t>* received_;
  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
};

}  // namespace kiln
