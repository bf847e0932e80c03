#include "kiln/cache/disk_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <random>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/cache/task_runner.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr int kShards = 256;
constexpr size_t kKeyDigits = 2 * sizeof(Key);
constexpr uint64_t kBlockBytes = 4096;
// Eviction looks at about this many files at a time, so its cost does not grow with the cache.
constexpr size_t kEvictionSample = 256;
constexpr Duration kEvictionTime(200);
constexpr time_t kTouchAfterSeconds = 60;
constexpr time_t kAbandonedAfterSeconds = 600;

[[noreturn]] void FailOn(const char* action, const fs::path& path) {
  const int error = errno;
  Fail(ErrorCode::kUnavailable, "cannot {} {}: {}", action, path.string(), std::strerror(error));
}

fs::path ChooseFolder(const StoreOptions& options) {
  if (!options.cache_dir.empty()) return fs::absolute(options.cache_dir);
  if (const auto base = Environment("XDG_CACHE_HOME")) return fs::absolute(*base) / "kiln";
  if (const auto home = Environment("HOME")) return fs::path(*home) / ".cache/kiln";
  return Format("/tmp/kiln-cache-{}", geteuid());
}

bool OthersCanWrite(const struct stat& status) {
  const bool foreign = status.st_uid != geteuid() && status.st_uid != 0;
  return foreign || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

[[noreturn]] void Distrust(const fs::path& path) {
  Fail(ErrorCode::kDenied, "other users can write to {}; make it private or pass --trust-cache-dir",
       path.string());
}

uint64_t InBlocks(uint64_t bytes) { return RoundUp(bytes, kBlockBytes); }

void MakeFolders(const fs::path& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) == 0 || errno == EEXIST) return;
  if (errno != ENOENT || path == path.parent_path()) FailOn("create", path);
  MakeFolders(path.parent_path(), mode);
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) FailOn("create", path);
}

void WriteAll(const FileDescriptor& file, std::string_view bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0) FailOn("write", path);
    bytes.remove_prefix(written);
  }
}

struct File {
  fs::path path;
  uint64_t bytes;
  std::pair<time_t, long> used;
  bool is_entry;  // Else a lock or a half-written file whose process died.
};

void ListShard(const fs::path& shard, std::vector<File>& files) {
  std::error_code ignored;
  for (const fs::directory_entry& item : fs::directory_iterator(shard, ignored)) {
    const std::string name = item.path().filename();
    const size_t digits = std::min(name.find_first_not_of("0123456789abcdef"), name.size());
    struct stat status{};
    if (digits != kKeyDigits || lstat(item.path().c_str(), &status) != 0) continue;
    const bool is_entry = name.size() == kKeyDigits;
    if (is_entry || std::time(nullptr) - status.st_mtime > kAbandonedAfterSeconds) {
      const std::pair used(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
      files.push_back({item.path(), InBlocks(status.st_size), used, is_entry});
    }
  }
}

}  // namespace

DiskStore::DiskStore(const StoreOptions& options)
    : folder_(ChooseFolder(options)),
      trusted_(options.trust_cache_dir),
      max_bytes_(options.disk_cache.bytes) {}

fs::path DiskStore::ShardPath(int shard) const {
  return folder_ / Format("artifacts/{:02x}", shard % kShards);
}

fs::path DiskStore::PathOf(const Key& key) const { return ShardPath(key[0]) / ToHex(key); }

void DiskStore::CheckFolder() const {
  struct stat status{};
  if (!trusted_ && stat(folder_.c_str(), &status) == 0 && OthersCanWrite(status)) Distrust(folder_);
}

FileDescriptor DiskStore::Create(const fs::path& path, int flags) const {
  CheckFolder();
  const mode_t mask = trusted_ ? 0777 : 0700;
  flags |= O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  FileDescriptor file(open(path.c_str(), flags, 0666 & mask));
  if (!file && errno == ENOENT) {
    MakeFolders(path.parent_path(), mask);
    file = FileDescriptor(open(path.c_str(), flags, 0666 & mask));
  }
  if (!file) FailOn("create", path);
  return file;
}

std::optional<std::string> DiskStore::Get(const Key& key) {
  CheckFolder();
  const fs::path path = PathOf(key);
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && (errno == ENOENT || errno == ESTALE)) return std::nullopt;
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) FailOn("read", path);
  // The folder may have been swapped since it was checked; the open file cannot be.
  if (!trusted_ && OthersCanWrite(status)) Distrust(path);

  std::string bytes(std::min<uint64_t>(status.st_size, max_bytes_), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t got = read(file.get(), &bytes[done], bytes.size() - done);
    if (got < 0) FailOn("read", path);
    if (got == 0) bytes.resize(done);
    done += got;
  }
  if (std::time(nullptr) - status.st_mtime > kTouchAfterSeconds) futimens(file.get(), nullptr);
  return bytes;
}

std::optional<std::string> DiskStore::Add(const Key& key, const std::string& value) {
  if (auto earlier = Get(key)) return earlier;
  const uint64_t bytes = InBlocks(value.size());
  if (bytes > max_bytes_) return std::nullopt;
  MakeRoom(key[1], bytes);

  const fs::path path = PathOf(key);
  std::random_device random;
  const fs::path partial = Format("{}.{:x}{:x}.partial", path.string(), random(), random());
  try {
    WriteAll(Create(partial, O_EXCL), value, partial);
    if (rename(partial.c_str(), path.c_str()) != 0) FailOn("write", path);
  } catch (const Error&) {
    unlink(partial.c_str());
    UpdateTotal([&](int64_t total) { return total - bytes; });
    throw;
  }
  return std::nullopt;
}

void DiskStore::Remove(const Key& key) {
  const fs::path path = PathOf(key);
  if (unlink(path.c_str()) != 0 && errno != ENOENT) FailOn("remove", path);
}

// All processes keep one running total in a file. A crash can only leave it too high.
uint64_t DiskStore::UpdateTotal(const std::function<int64_t(int64_t)>& update) const {
  const fs::path path = folder_ / "artifacts/total";
  const FileDescriptor file = Create(path, 0);
  flock(file.get(), LOCK_EX);
  int64_t total = 0;
  if (pread(file.get(), &total, sizeof total, 0) != sizeof total) total = 0;
  total = std::max<int64_t>(update(std::clamp<int64_t>(total, 0, INT64_MAX / 2)), 0);
  if (pwrite(file.get(), &total, sizeof total, 0) != sizeof total) FailOn("write", path);
  flock(file.get(), LOCK_UN);  // A fork may hold the descriptor open.
  return total;
}

void DiskStore::MakeRoom(int first_shard, uint64_t bytes) const {
  uint64_t total = UpdateTotal([&](int64_t before) { return before + bytes; });
  const Clock::time_point deadline = Clock::now() + kEvictionTime;
  for (int shard = first_shard; total > max_bytes_ && Clock::now() < deadline;) {
    std::vector<File> files;
    int listed = 0;
    for (; listed < kShards && files.size() < kEvictionSample; ++listed) {
      ListShard(ShardPath(shard++), files);
    }
    std::ranges::sort(files, {}, &File::used);

    // Having seen every file, we can correct the total, which deletions by hand leave too high.
    uint64_t sampled = 0;
    for (const File& file : files) sampled += file.bytes;
    int64_t change = listed == kShards ? static_cast<int64_t>(sampled + bytes - total) : 0;
    // Going a little below the bound spares the next writes this search.
    const uint64_t goal = max_bytes_ - std::min(max_bytes_, sampled / 8);
    for (size_t i = 0; i < (files.size() + 1) / 2 && total + change > goal; ++i) {
      if (unlink(files[i].path.c_str()) == 0) change -= static_cast<int64_t>(files[i].bytes);
    }
    total = UpdateTotal([&](int64_t before) { return before + change; });
  }
}

bool DiskStore::Lease(const Key& key) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto held = leases_.find(key); held != leases_.end()) {
      futimens(held->second.get(), nullptr);
      return true;
    }
  }
  FileDescriptor file = Create(PathOf(key) += ".lock", 0);
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    // Compile anyway if the file system has no locks, or if the holder is frozen.
    struct stat status{};
    if (errno != EWOULDBLOCK || fstat(file.get(), &status) != 0) return true;
    return std::chrono::seconds(std::time(nullptr) - status.st_mtime) > kLeaseLife;
  }
  futimens(file.get(), nullptr);
  const std::scoped_lock lock(mutex_);
  leases_.emplace(key, std::move(file));
  return true;
}

void DiskStore::Release(const Key& key) {
  std::unique_lock lock(mutex_);
  const auto lease = leases_.extract(key);
  lock.unlock();
  if (lease) unlink((PathOf(key) += ".lock").c_str());
}

DiskStore::Usage DiskStore::Measure() const {
  Usage usage;
  for (int shard = 0; shard < kShards; ++shard) {
    std::vector<File> files;
    ListShard(ShardPath(shard), files);
    for (const File& file : files) {
      usage.entries += file.is_entry ? 1 : 0;
      usage.bytes += file.bytes;
    }
  }
  return usage;
}

DiskStore::Usage DiskStore::Purge() {
  Usage removed;
  for (int shard = 0; shard < kShards; ++shard) {
    std::vector<File> files;
    ListShard(ShardPath(shard), files);
    for (const File& file : files) {
      if (unlink(file.path.c_str()) != 0 && errno != ENOENT) FailOn("remove", file.path);
      removed.entries += file.is_entry ? 1 : 0;
      removed.bytes += file.bytes;
    }
  }
  unlink((folder_ / "artifacts/total").c_str());
  return removed;
}

}  // namespace kiln
