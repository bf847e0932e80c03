#include "kiln/base/cpus.h"
#include "kiln/base/error.h"
#include "kiln/cache/disk_store.h"
#include "kiln/cli/command.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/cli/unknown_variables.h"
#include "kiln/server/server.h"

namespace kiln::cli {
namespace {

Quotas ParseQuotas(const std::vector<std::string>& texts) {
  Quotas quotas;
  for (const std::string& text : SplitAtCommas(texts)) {
    const size_t equals = text.rfind('=');
    int& quota =
        equals == std::string::npos ? quotas.usual : quotas.by_team[text.substr(0, equals)];
    ParseSetting("--quota", text.substr(equals + 1), quota);
    if (quota == 0) Invalid("--quota: {} would allow no compile at all", Quote(text));
  }
  return quotas;
}

class ServeCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    const ClientOptions own = OwnClientOptions();
    options_.workers = own.workers;
    options_.fingerprint = own.local_fingerprint;

    flags.Option("--listen", "ADDRESS", options_.listen,
                 "HOST:PORT or unix:PATH; may repeat (a socket private to the user)");
    flags.Option("--metrics", "HOST:PORT", options_.metrics, "Serve Prometheus text at /metrics");
    flags.Option("--log-level", "LEVEL", options_.log_level,
                 "debug, info (default), warning or error");
    flags.Option("--drain-delay", "SECONDS", options_.drain_delay,
                 "After SIGTERM, go on accepting calls for this long (0)");
    flags.Option("--drain-timeout", "SECONDS", options_.drain_timeout,
                 "Then wait this long for calls to finish (120)");
    flags.Option("--network-memory", "SIZE", options_.network_memory,
                 "What connections and their requests may hold (1GiB)");
    DeclareSecurity(flags, options_.security);
    flags.Option("--quota", "[TEAM=]N", quotas_,
                 "Compiles that a team, or any other, may have under way; may repeat");
    flags.Option("--operator", "TEAM", options_.operators, "A team that may purge; may repeat");

    DeclareWorkers(flags, options_.workers);
    flags.Option("--queue", "N", options_.workers.queue, "Compiles that may wait (4096)");
    flags.Option("--recycle-after", "N", options_.workers.recycle_after,
                 "Replace a worker after this many compiles (1000)");

    DeclareStores(flags, options_.stores);
    flags.Option("--memory-cache", "SIZE", options_.stores.memory_cache, "Its bound (256MiB)");
    flags.Option("--store-retry", "SECONDS", options_.stores.store_retry,
                 "How long a store that failed is bypassed (10)");
    DeclareValkey(flags, options_.valkey);

    flags.Option("--traces", "on|off", options_.traces.enabled, "Keep the traces of models (on)");
    flags.Option("--trace-quota", "SIZE", options_.traces.quota,
                 "What one credential's traces may take of each store (128MiB)");
    flags.Switch("--anonymous-traces", options_.traces.for_strangers,
                 "Let TCP callers with no credential share traces");
    flags_ = flags;
  }

  void Run() override {
    options_.quotas = ParseQuotas(quotas_);
    options_.operators = SplitAtCommas(options_.operators);
    // The log shows what the defaults come to on this machine.
    if (options_.workers.workers == 0) options_.workers.workers = UsableCpus();
    options_.stores.cache_dir = DiskStore(options_.stores).folder();
    for (const Flag& flag : flags_.all())
      options_.settings.emplace_back(flag.name.substr(2), flag.show());
    options_.unknown_variables = FindUnknownVariables(flags_);
    server::Serve(options_);
  }

 private:
  static void DeclareValkey(Flags& flags, ValkeyOptions& valkey) {
    Flag& url = flags.Option("--valkey", "URL", valkey.url,
                             "The store that replicas share, such as rediss://host:6379");
    url.set = [&valkey](const std::string& source, const std::string& text) {
      const size_t at = text.rfind('@');
      if (source == "--valkey" && at != std::string::npos &&
          text.find(':', text.find(':') + 1) < at) {
        Invalid("--valkey: other users can read a command line; use --valkey-password-file");
      }
      valkey.url = text;
    };
    // Without the user and the password.
    url.show = [&valkey] {
      const size_t at = valkey.url.rfind('@');
      if (at == std::string::npos) return valkey.url;
      return valkey.url.substr(0, valkey.url.find("//") + 2) + valkey.url.substr(at + 1);
    };
    flags.Option("--valkey-password-file", "FILE", valkey.password_file, "Holds its password");
    flags.Option("--valkey-ca", "FILE", valkey.ca_file, "Who signs its certificate");
    flags.Option("--valkey-cert", "FILE", valkey.cert_file, "Our certificate, if it asks for one");
    flags.Option("--valkey-key", "FILE", valkey.key_file, "That certificate's key");
  }

  Flags flags_;
  std::vector<std::string> quotas_;
  server::ServerOptions options_;
};

const Register<ServeCommand> kServe("serve", "Run the compile service");

}  // namespace
}  // namespace kiln::cli
