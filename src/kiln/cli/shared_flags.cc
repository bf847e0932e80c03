#include "kiln/cli/shared_flags.h"

#include <cstdlib>
#include <filesystem>

#include "kiln/base/process.h"
#include "kiln/cli/command.h"
#include "kiln/jit/toolchain/fingerprint.h"

namespace kiln::cli {

void DeclareTarget(Flags& flags, std::string& target) {
  flags.Option("--target", "TARGET", target,
               "host (default) or cuda for this machine's; or one such as host:x86-64-v3 or "
               "cuda:sm_90");
}

ClientOptions OwnClientOptions() {
  // gRPC would log beside our one line, which already holds its message.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
  ClientOptions options;
  std::error_code ignored;
  std::string& program = options.workers.program;
  if (program.empty() || std::filesystem::equivalent(program, kThisProgram, ignored)) {
    program = kThisProgram;
    options.local_fingerprint = [](const Target& target) { return Fingerprint(target.kind); };
  }
  return options;
}

void DeclareClient(Flags& flags, ClientOptions& options) {
  options = OwnClientOptions();
  options.no_fallback = true;
  options.always_ask = true;
  options.on_warning = DeferWarning;
  DeclareServer(flags, options);
  flags.Option("--fingerprint", "TEXT", options.fingerprint, "Accept only this compiler build");
  flags.Option("--job", "ID", options.job, "Ranks with one id get one build (the launcher's id)");
  flags.Option("--bundle", "FILE", options.bundle, "Take kernels from here, with no compiler");
  flags.Option("--record", "DIR", options.record, "Save each graph here, for `kiln compile`");
  DeclareStores(flags, options.stores);
  DeclareWorkers(flags, options.workers);
}

void DeclareServer(Flags& flags, ClientOptions& options) {
  flags.Option("--server", "ADDRESS", options.server,
               "Ask the service at HOST:PORT or unix:PATH; commas separate replicas");
  flags.Option("--timeout", "SECONDS", options.timeout, "How long to wait for an answer");
  flags.Option("--connect-timeout", "SECONDS", options.connect_timeout,
               "How long to retry an unreachable service");
  DeclareSecurity(flags, options.security);
}

void DeclareSecurity(Flags& flags, SecurityOptions& options) {
  flags.Option("--tls-cert", "FILE", options.tls_cert, "This end's certificate chain");
  flags.Option("--tls-key", "FILE", options.tls_key, "Its private key");
  flags.Option("--tls-ca", "FILE", options.tls_ca, "Who signs the other end's certificate");
  flags.Option("--token-file", "FILE", options.token_file, "Holds the token that clients present");
  flags.Switch("--insecure", options.insecure, "Allow TCP without TLS or authentication");
}

void DeclareStores(Flags& flags, StoreOptions& options) {
  flags.Option("--cache-dir", "DIR", options.cache_dir, "Default: kiln under XDG_CACHE_HOME");
  flags.Switch("--trust-cache-dir", options.trust_cache_dir,
               "Use it even if other users can write to it");
  flags.Option("--disk-cache", "SIZE", options.disk_cache, "Its bound (4GiB); 0 turns it off");
}

void DeclareWorkers(Flags& flags, WorkerOptions& options) {
  flags.Option("--workers", "N", options.workers, "Compiler processes (one for each usable CPU)");
  flags.Option("--compile-timeout", "SECONDS", options.compile_timeout, "A compile's limit (120)");
  flags.Option("--compile-memory", "SIZE", options.compile_memory, "A compile's limit (4GiB)");
}

}  // namespace kiln::cli
