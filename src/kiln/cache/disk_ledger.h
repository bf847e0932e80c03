#pragma once

#include <array>
#include <cstdint>

#include "kiln/base/file_descriptor.h"

namespace kiln {

// How much each shard of a cache folder holds, in one file that all its processes share. Cleaners
// delete entries behind its back, so a count is only a guess, which each listing of its shard
// corrects. The file is locked for as long as this object lives.
class DiskLedger {
 public:
  static constexpr int kShards = 256;

  // Throws kUnavailable if another process does not give up the lock.
  explicit DiskLedger(FileDescriptor file);
  ~DiskLedger();

  uint64_t total() const;
  // Whether the shard was never listed, and whether it was not for some minutes.
  bool IsUnknown(int shard) const { return counts_.shards[shard].listed_at == 0; }
  bool IsStale(int shard) const;
  void Set(int shard, uint64_t bytes);
  void Change(int shard, int64_t bytes);
  // A failure leaves its cause in errno.
  [[nodiscard]] bool Save();

 private:
  struct Shard {
    uint64_t bytes;
    int64_t listed_at;
  };

  FileDescriptor file_;
  struct {
    uint64_t total;  // First, where an older release that shares the folder keeps its own.
    std::array<Shard, kShards> shards;
  } counts_{};
};

}  // namespace kiln
