#pragma once

#include <string>

#include "kiln/base/setting.h"

namespace kiln {

// How the two ends of a TCP connection know each other. Each is the path of a file.
struct SecurityOptions {
  std::string tls_cert = Setting("KILN_TLS_CERT");  // This end's certificate chain, in PEM.
  std::string tls_key = Setting("KILN_TLS_KEY");
  std::string tls_ca = Setting("KILN_TLS_CA");  // Signs the other end's certificate.
  std::string token_file = Setting("KILN_TOKEN_FILE");
  bool insecure = Setting("KILN_INSECURE", false);  // Allows plaintext.
};

}  // namespace kiln
