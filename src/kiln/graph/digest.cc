// Apart from program.cc, so that what only reads graphs need not link OpenSSL.

// The newer calls load OpenSSL's configuration and providers, which costs a short process more
// than all else that it does with a graph.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include "kiln/graph/canonical.h"
#include "kiln/graph/program.h"

namespace kiln {

Digest Sha256(std::string_view bytes) {
  SHA256_CTX context;
  Digest digest;
  SHA256_Init(&context);
  SHA256_Update(&context, bytes.data(), bytes.size());
  SHA256_Final(digest.data(), &context);
  return digest;
}

std::string ToHex(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const uint8_t byte : digest) hex += {kDigits[byte / 16], kDigits[byte % 16]};
  return hex;
}

Digest HashCanonical(const Program& canonical) {
  return Sha256(std::visit([](const auto& form) { return CanonicalBytes(form); }, canonical));
}

}  // namespace kiln
