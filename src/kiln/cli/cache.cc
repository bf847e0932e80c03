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
    DeclareSecurity(flags, options_.security);
  }

  void Run() override {
    DiskStore store(options_.stores);
    if (action_ == "purge" && !keys_.empty()) {
      PurgeKeys(store);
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
  void PurgeKeys(DiskStore& store) const {
    std::vector<Key> keys(keys_.size());
    std::ranges::transform(keys_, keys.begin(), ParseKey);
    for (const Key& key : keys) {
      const auto report = [&](const std::string& place, const std::vector<Origin>& held) {
        std::vector<std::string> names(held.size());
        std::ranges::transform(held, names.begin(), [](Origin cache) { return NameOf(cache); });
        std::cout << Format("{} {}: {}\n", ToHex(key), place,
                            held.empty() ? "not there" : "removed from " + Join(names));
      };
      const bool compiled_here = store.Remove(key);
      const bool was_here = store.Remove(client::KeyOnNode(key, options_)) || compiled_here;
      report(store.folder(), was_here ? std::vector{Origin::kDisk} : std::vector<Origin>());
      if (!options_.server.empty()) client::PurgeOnService(key, options_, report);
    }
  }

  std::string action_ = "usage";
  std::vector<std::string> keys_;
  ClientOptions options_;
};

const Register<CacheCommand> kCache("cache", "Show the disk cache's usage, or purge it");

}  // namespace
}  // namespace kiln::cli
