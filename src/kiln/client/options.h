#pragma once

#include <functional>
#include <string>

#include "kiln/base/setting.h"
#include "kiln/base/target.h"

namespace kiln {

// Every default below comes from the environment variable that it names.

// Where artifacts are kept on this machine.
struct StoreOptions {
  // Empty means `kiln` under XDG_CACHE_HOME.
  std::string cache_dir = Setting("KILN_CACHE_DIR");
  // Uses the folder even if other users can write to it, and so can choose the code that we run.
  bool trust_cache_dir = Setting("KILN_TRUST_CACHE_DIR", false);
  ByteSize disk_cache = Setting("KILN_DISK_CACHE", ByteSize{4ULL << 30});  // 0 turns it off.
  ByteSize memory_cache = Setting("KILN_MEMORY_CACHE", ByteSize{256 << 20});
};

// The processes that compile on this machine.
struct WorkerOptions {
  int workers = Setting("KILN_WORKERS", 0);  // At most. 0 means one for each usable CPU.
  Duration compile_timeout = Setting("KILN_COMPILE_TIMEOUT", Duration(120'000));
  ByteSize compile_memory = Setting("KILN_COMPILE_MEMORY", ByteSize{4ULL << 30});
  // The `kiln` program. Empty means the one beside this library, else the one on PATH.
  std::string program = Setting("KILN_PROGRAM");
};

// How the two ends of a TCP connection know each other. Each is the path of a file.
struct SecurityOptions {
  std::string tls_cert = Setting("KILN_TLS_CERT");  // This end's certificate chain, in PEM.
  std::string tls_key = Setting("KILN_TLS_KEY");
  std::string tls_ca = Setting("KILN_TLS_CA");  // Signs the other end's certificate.
  std::string token_file = Setting("KILN_TOKEN_FILE");
  bool insecure = Setting("KILN_INSECURE", false);  // Allows plaintext.
};

struct ClientOptions {
  std::string server = Setting("KILN_SERVER");  // HOST:PORT or unix:PATH. Empty compiles locally.
  SecurityOptions security;
  // Accepts artifacts only from the compiler with this fingerprint, or with this build id.
  std::string fingerprint = Setting("KILN_FINGERPRINT");
  // How long the service may go without answering any graph of a call, queueing included.
  Duration timeout = Setting("KILN_TIMEOUT", Duration(600'000));
  // How long to keep trying a service that is unreachable or serves another compiler.
  Duration connect_timeout = Setting("KILN_CONNECT_TIMEOUT", Duration(5'000));
  // Forbids compiling locally after that.
  bool no_fallback = Setting("KILN_NO_FALLBACK", false);
  // A folder that receives each distinct graph, for `kiln compile` to warm a cache with.
  std::string record = Setting("KILN_RECORD");

  StoreOptions stores;
  WorkerOptions workers;
  // Gives the fingerprint of the program that `workers` names, so that a cache hit starts no
  // process. Only a program that holds the compiler can; others leave it empty.
  std::function<std::string(const Target&)> local_fingerprint;
};

}  // namespace kiln
