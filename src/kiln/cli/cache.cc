#include <algorithm>
#include <iostream>

#include "kiln/base/error.h"
#include "kiln/cache/disk_store.h"
#include "kiln/cli/command.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/purge.h"

namespace kiln::cli {
namespace {

std::string InMebibytes(uint64_t bytes) { return Format("{:.1f} MiB", bytes / 0x1p20); }

class CacheCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("ACTION", action_, "usage (default) or purge");
    flags.Positional("KEY", keys_, "Purge only these, and with --server from its replicas too");
    options_ = OwnClientOptions();
    DeclareStores(flags, options_.stores);
    flags.Option("--server", "ADDRESS", options_.server, "Commas separate replicas");
    flags.Option("--trace-owner", "OWNER", trace_owner_,
                 "Purge only this credential's traces from the server; with no KEY, all of them");
    DeclareSecurity(flags, options_.security);
  }

  void Run() override {
    DiskStore store(options_.stores);
    if (action_ == "purge" && !(keys_.empty() && trace_owner_.empty())) {
      PurgeKeys();
    } else if (action_ == "usage" && keys_.empty()) {
      const DiskStore::Usage usage = store.Measure();
      std::cout << Format("folder   {}\nentries  {}\nsize     {} of {}\n", store.folder().string(),
                          usage.entries, InMebibytes(usage.bytes),
                          InMebibytes(options_.stores.disk_cache.bytes));
    } else if (action_ == "purge") {
      const DiskStore::Usage removed = store.Purge();
      std::cout << Format("removed {} entries ({}) from {}\n", removed.entries,
                          InMebibytes(removed.bytes), store.folder().string());
    } else {
      Invalid("cannot do {}: use usage or purge, and a KEY only with purge", Quote(action_));
    }
  }

 private:
  void PurgeKeys() const {
    std::optional<Digest> owner;
    if (!trace_owner_.empty()) {
      if (options_.server.empty()) Invalid("--trace-owner needs --server");
      owner = ParseKey(trace_owner_);
    }
    std::vector<std::optional<Key>> keys(std::max<size_t>(keys_.size(), 1));
    std::ranges::transform(keys_, keys.begin(), ParseKey);
    for (const std::optional<Key>& key : keys) {
      const auto report = [&](const std::string& place, const std::vector<Origin>& held) {
        std::vector<std::string> names(held.size());
        std::ranges::transform(held, names.begin(), [](Origin cache) { return NameOf(cache); });
        std::cout << Format("{} {}: {}\n", ToHex(key ? *key : *owner), place,
                            held.empty() ? "not there" : "removed from " + Join(names));
      };
      client::Purge(key, owner, options_, report);
    }
  }

  std::string action_ = "usage";
  std::vector<std::string> keys_;
  std::string trace_owner_;
  ClientOptions options_;
};

const Register<CacheCommand> kCache("cache", "Show the disk cache's usage, or purge it");

}  // namespace
}  // namespace kiln::cli
