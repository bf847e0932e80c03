#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>

#include "kiln/base/file_descriptor.h"
#include "kiln/cache/options.h"
#include "kiln/cache/store.h"

namespace kiln {

// A file for each value, in a folder that many processes may share, also over NFS. A file appears
// whole, by a rename, and is never synced: after a power cut its checksum fails. A lease is a file
// lock, so it ends with its process.
class DiskStore : public ArtifactStore {
 public:
  // Touches no file.
  explicit DiskStore(const StoreOptions& options);

  Origin origin() const override { return Origin::kDisk; }
  std::optional<std::string> Get(const Key& key) override;
  std::optional<std::string> Add(const Key& key, const std::string& value) override;
  void Remove(const Key& key) override;
  bool Lease(const Key& key) override;
  void Release(const Key& key) override;

  struct Usage {
    uint64_t entries = 0;
    uint64_t bytes = 0;  // In whole blocks.
  };
  const std::filesystem::path& folder() const { return folder_; }
  Usage Measure() const;
  // Removes every entry, and nothing that kiln did not write. Returns what it removed.
  Usage Purge();

 private:
  std::filesystem::path ShardPath(int shard) const;
  std::filesystem::path PathOf(const Key& key) const;
  void CheckFolder() const;
  FileDescriptor Create(const std::filesystem::path& path, int flags) const;
  uint64_t UpdateTotal(const std::function<int64_t(int64_t)>& update) const;
  void MakeRoom(int first_shard, uint64_t bytes) const;

  const std::filesystem::path folder_;
  const bool trusted_;
  const uint64_t max_bytes_;
  std::mutex mutex_;
  std::map<Key, FileDescriptor> leases_;
};

}  // namespace kiln
