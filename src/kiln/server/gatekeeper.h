#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/server/certificates.h"
#include "kiln/server/token_file.h"

namespace grpc {
class AuthContext;
}

namespace kiln::server {

// Decides who may call, and for which team. Thread-safe.
class Gatekeeper {
 public:
  // The team of a caller whose credentials have no name, or who needs none.
  static constexpr const char* kDefaultTeam = "default";

  // Throws kInvalid if the files are not usable, or if the options would leave one of the addresses
  // open to others without `insecure`.
  Gatekeeper(const SecurityOptions& options, const std::vector<std::string>& addresses,
             std::vector<std::string> operators);

  // With TLS they turn a stranger away by its headers, before its request takes any memory, and
  // tell `on_refusal`.
  std::shared_ptr<grpc::ServerCredentials> CredentialsFor(
      const std::string& address, std::function<void(const Error&)> on_refusal) const;

  // `authorization` is that header. Throws kDenied, or kUnavailable if a file that would decide
  // cannot be read.
  std::string TeamOf(std::optional<std::string_view> authorization,
                     const grpc::AuthContext* connection) const;
  // Whether anyone is asked for credentials. If not, there is no need to call TeamOf.
  bool checks_callers() const { return tokens_ || checks_certificates_; }
  // Throws kDenied unless the caller may purge. `peer` is its address.
  void CheckOperator(const std::string& team, const std::string& peer) const;

  // Whose traces a caller sees, once TeamOf has let it in: its token's, else its certificate's,
  // else those of the Unix socket. It is never the team, so that what a leaked credential wrote
  // goes out of use with it.
  Digest OwnerOf(std::optional<std::string_view> authorization, const grpc::AuthContext* connection,
                 const std::string& peer) const;
  // The owner of every caller over TCP that has no credential.
  static Digest Strangers();
  // All but those of certificates, of which there is no list.
  std::vector<Digest> KnownOwners() const;

  // Reads every file again, and may hang as they do. Returns what is wrong, by option.
  using Flaws = std::map<std::string_view, std::string>;
  Flaws Reload();

  // Why no client could get in now, or nothing.
  std::string Trouble() const;
  // When each certificate expires, by option.
  std::map<std::string_view, time_t> Expiries() const;

 private:
  bool HasAuthority() const;

  const std::vector<std::string> operators_;
  std::optional<TokenFile> tokens_;
  std::optional<Certificates> certificates_;
  bool checks_certificates_ = false;
};

}  // namespace kiln::server
