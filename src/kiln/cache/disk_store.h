#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "kiln/cache/disk_ledger.h"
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
  uint64_t bytes_received() const override { return received_; }
  std::optional<std::string> Get(const Key& key) override;
  std::optional<std::string> Add(const Key& key, const std::string& value) override;
  bool Replace(const Key& key, const std::string& value) override;
  bool Remove(const Key& key) override;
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
  std::filesystem::path PathOf(const Key& key) const;
  void CheckFolder() const;
  FileDescriptor Create(const std::filesystem::path& path, int flags) const;
  [[noreturn]] void FailOn(const char* action, const std::filesystem::path& path) const;
  void MakeRoom(DiskLedger& ledger, const Key& key, uint64_t bytes) const;

  const std::filesystem::path folder_;
  const bool trusted_;
  const uint64_t max_bytes_;
  std::atomic<uint64_t> received_ = 0;
  std::mutex mutex_;
  std::map<Key, FileDescriptor> leases_;
};

}  // namespace kiln
