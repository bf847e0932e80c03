#include "kiln/cache/disk_ledger.h"

#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <thread>

#include "kiln/base/error.h"
#include "kiln/cache/task_runner.h"

namespace kiln {
namespace {

constexpr Duration kLongestWait(700);
constexpr std::chrono::microseconds kLockPoll(200);
constexpr time_t kStaleAfterSeconds = 600;
constexpr uint64_t kMaxShardBytes = uint64_t{1} << 52;  // So that damage cannot overflow the sum.

}  // namespace

DiskLedger::DiskLedger(FileDescriptor file) : file_(std::move(file)) {
  const Clock::time_point deadline = Clock::now() + kLongestWait;
  // Any other error means that the file system has no locks, and we do without.
  while (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (Clock::now() > deadline) {
      Fail(ErrorCode::kUnavailable, "another process keeps the cache folder locked");
    }
    std::this_thread::sleep_for(kLockPoll);
  }
  if (pread(file_.get(), &counts_, sizeof counts_, 0) != sizeof counts_) counts_ = {};
  for (Shard& shard : counts_.shards) {
    if (shard.bytes > kMaxShardBytes) shard = {};
  }
}

// A fork may hold the descriptor open.
DiskLedger::~DiskLedger() { flock(file_.get(), LOCK_UN); }

bool DiskLedger::Save() {
  counts_.total = total();
  errno = ENOSPC;  // A short write sets none.
  return pwrite(file_.get(), &counts_, sizeof counts_, 0) == sizeof counts_;
}

uint64_t DiskLedger::total() const {
  uint64_t sum = 0;
  for (const Shard& shard : counts_.shards) sum += shard.bytes;
  return sum;
}

bool DiskLedger::IsStale(int shard) const {
  const time_t now = std::time(nullptr);
  const int64_t listed_at = counts_.shards[shard].listed_at;
  return listed_at < now - kStaleAfterSeconds || listed_at > now + kStaleAfterSeconds;
}

void DiskLedger::Set(int shard, uint64_t bytes) {
  counts_.shards[shard] = {bytes, std::time(nullptr)};
}

void DiskLedger::Change(int shard, int64_t bytes) {
  uint64_t& count = counts_.shards[shard].bytes;
  count = std::max<int64_t>(static_cast<int64_t>(count) + bytes, 0);
}

}  // namespace kiln
