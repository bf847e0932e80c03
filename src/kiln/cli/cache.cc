#include <iostream>

#include "kiln/base/error.h"
#include "kiln/cache/disk_store.h"
#include "kiln/cli/command.h"
#include "kiln/cli/shared_flags.h"

namespace kiln::cli {
namespace {

std::string InMebibytes(uint64_t bytes) { return Format("{:.1f} MiB", bytes / 0x1p20); }

class CacheCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("ACTION", action_, "usage (default) or purge");
    DeclareStores(flags, options_);
  }

  void Run() override {
    DiskStore store(options_);
    if (action_ == "usage") {
      const DiskStore::Usage usage = store.Measure();
      std::cout << Format("folder   {}\nentries  {}\nsize     {} of {}\n", store.folder().string(),
                          usage.entries, InMebibytes(usage.bytes),
                          InMebibytes(options_.disk_cache.bytes));
    } else if (action_ == "purge") {
      const DiskStore::Usage removed = store.Purge();
      std::cout << Format("removed {} entries ({}) from {}\n", removed.entries,
                          InMebibytes(removed.bytes), store.folder().string());
    } else {
      Invalid("unknown action {}: use usage or purge", Quote(action_));
    }
  }

 private:
  std::string action_ = "usage";
  StoreOptions options_;
};

const Register<CacheCommand> kCache("cache", "Show the disk cache's usage, or purge it");

}  // namespace
}  // namespace kiln::cli
