#include <filesystem>

#include "kiln/cache/disk_store.h"
#include "kiln/cli/doctor/checks.h"
#include "kiln/cli/flags.h"
#include "kiln/client/bundle.h"

namespace kiln::cli::doctor {
namespace {

constexpr size_t kSampleBytes = 64 << 10;

// It counts no entries, which on a network file system can take minutes.
std::string TryCache(const StoreOptions& options) {
  if (options.disk_cache.bytes == 0) return "off";
  DiskStore store(options);
  const Key key = Sha256("kiln doctor");
  if (!store.Replace(key, std::string(kSampleBytes, '\0'))) {
    Invalid("its bound of {} bytes is too small to be of use", options.disk_cache.bytes);
  }
  store.Remove(key);
  return Format("{}, up to {}, on a disk with {}MiB free", store.folder().string(),
                ShowSetting(options.disk_cache),
                std::filesystem::space(store.folder()).available >> 20);
}

}  // namespace

void CheckCache(Checkup& checkup, const StoreOptions& options) {
  checkup.Check("cache",
                "Set KILN_CACHE_DIR to a private folder on a local disk with room. "
                "`kiln cache purge` frees space, and KILN_DISK_CACHE is the bound.",
                [options] { return TryCache(options); });
}

void CheckBundle(Checkup& checkup, const std::string& path) {
  if (path.empty()) return;
  checkup.Check("bundle", "Write it again with `kiln compile --export`, or unset KILN_BUNDLE.",
                [path] {
                  const Bundle bundle(path);
                  return path;
                });
}

}  // namespace kiln::cli::doctor
