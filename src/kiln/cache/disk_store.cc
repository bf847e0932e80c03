#include "kiln/cache/disk_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <random>
#include <utility>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/cache/task_runner.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr int kShards = DiskLedger::kShards;
constexpr size_t kKeyDigits = 2 * sizeof(Key);
constexpr uint64_t kBlockBytes = 4096;
// Eviction looks at about this many files at a time, so its cost does not grow with the cache.
constexpr size_t kEvictionSample = 256;
constexpr Duration kEvictionTime(200);
constexpr time_t kTouchAfterSeconds = 60;
constexpr time_t kAbandonedAfterSeconds = 600;
constexpr uint64_t kMaxEntryBytes = uint64_t{1} << 30;
constexpr size_t kReadBytes = 128 << 10;
// Errors that may be one file's or one shard's, when the rest of the folder is fine.
constexpr auto kLocalErrors = std::to_array({EACCES, EPERM, EIO, EISDIR, ENOTDIR, ELOOP, ENXIO});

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

std::string Distrust(const fs::path& path) {
  return Format("other users can write to {}; make it private or pass --trust-cache-dir",
                path.string());
}

uint64_t InBlocks(uint64_t bytes) { return RoundUp(bytes, kBlockBytes); }

// Each of these leaves the cause of a failure in errno.
bool MakeFolders(const fs::path& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) == 0 || errno == EEXIST) return true;
  if (errno != ENOENT || path == path.parent_path()) return false;
  return MakeFolders(path.parent_path(), mode) &&
         (mkdir(path.c_str(), mode) == 0 || errno == EEXIST);
}

bool WriteAll(const FileDescriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
}

struct File {
  fs::path path;
  uint64_t bytes;
  std::pair<time_t, long> used;
  int shard;
  bool is_entry;  // Else a lock or a half-written file whose process died.
};

fs::path ShardPath(const fs::path& folder, int shard) {
  return folder / Format("artifacts/{:02x}", shard);
}

// Adds to `files`, and returns the bytes that it added.
uint64_t ListShard(const fs::path& folder, int shard, std::vector<File>& files) {
  uint64_t bytes = 0;
  std::error_code ignored;
  for (const fs::directory_entry& item :
       fs::directory_iterator(ShardPath(folder, shard), ignored)) {
    const std::string name = item.path().filename();
    const size_t digits = std::min(name.find_first_not_of("0123456789abcdef"), name.size());
    struct stat status{};
    if (digits != kKeyDigits || lstat(item.path().c_str(), &status) != 0) continue;
    const bool is_entry = name.size() == kKeyDigits;
    if (is_entry || std::time(nullptr) - status.st_mtime > kAbandonedAfterSeconds) {
      const std::pair used(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
      files.push_back({item.path(), InBlocks(status.st_size), used, shard, is_entry});
      bytes += files.back().bytes;
    }
  }
  return bytes;
}

}  // namespace

DiskStore::DiskStore(const StoreOptions& options)
    : folder_(ChooseFolder(options)),
      trusted_(options.trust_cache_dir),
      max_bytes_(options.disk_cache.bytes) {}

fs::path DiskStore::PathOf(const Key& key) const { return ShardPath(folder_, key[0]) / ToHex(key); }

void DiskStore::CheckFolder() const {
  struct stat status{};
  if (!trusted_ && stat(folder_.c_str(), &status) == 0 && OthersCanWrite(status)) {
    throw Error(ErrorCode::kDenied, Distrust(folder_));
  }
}

void DiskStore::FailOn(const char* action, const fs::path& path) const {
  const int error = errno;
  const std::string message =
      Format("cannot {} {}: {}", action, path.string(), std::strerror(error));
  const fs::path artifacts = folder_ / "artifacts";
  if (std::ranges::count(kLocalErrors, error) > 0 && path.parent_path() != artifacts &&
      access(artifacts.c_str(), R_OK | W_OK | X_OK) == 0) {
    throw BadEntry(message);
  }
  throw Error(ErrorCode::kUnavailable, message);
}

FileDescriptor DiskStore::Create(const fs::path& path, int flags) const {
  CheckFolder();
  const mode_t mask = trusted_ ? 0777 : 0700;
  flags |= O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  FileDescriptor file(open(path.c_str(), flags, 0666 & mask));
  if (!file && errno == ENOENT && MakeFolders(path.parent_path(), mask)) {
    file = FileDescriptor(open(path.c_str(), flags, 0666 & mask));
  }
  if (!file) FailOn("create", path);
  return file;
}

std::optional<std::string> DiskStore::Get(const Key& key) {
  CheckFolder();
  const fs::path path = PathOf(key);
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && (errno == ENOENT || errno == ESTALE)) return std::nullopt;
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) FailOn("read", path);
  // The folder may have been swapped since it was checked; the open file cannot be.
  if (!trusted_ && OthersCanWrite(status)) throw BadEntry(Distrust(path));
  if (!S_ISREG(status.st_mode) || std::cmp_greater(status.st_size, kMaxEntryBytes)) {
    throw BadEntry(Format("{} is not a cache entry", path.string()));
  }

  std::string bytes(status.st_size, '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t got = read(file.get(), &bytes[done], std::min(bytes.size() - done, kReadBytes));
    if (got < 0) FailOn("read", path);
    if (got == 0) bytes.resize(done);
    done += got;
    received_ += got;
  }
  if (std::time(nullptr) - status.st_mtime > kTouchAfterSeconds) futimens(file.get(), nullptr);
  return bytes;
}

std::optional<std::string> DiskStore::Add(const Key& key, const std::string& value) {
  if (auto earlier = Get(key)) return earlier;
  Replace(key, value);
  return std::nullopt;
}

// As after Remove, the ledger counts the old value until its shard is next listed.
bool DiskStore::Replace(const Key& key, const std::string& value) {
  const uint64_t bytes = InBlocks(value.size());
  if (bytes > max_bytes_) return false;

  // Locked to the end, so that a listing sees both the entry and its count, or neither.
  const fs::path ledger_path = folder_ / "artifacts/total";
  DiskLedger ledger(Create(ledger_path, 0));
  MakeRoom(ledger, key, bytes);
  ledger.Change(key[0], static_cast<int64_t>(bytes));
  if (!ledger.Save()) FailOn("write", ledger_path);

  const fs::path path = PathOf(key);
  std::random_device random;
  const fs::path partial = Format("{}.{:x}{:x}.partial", path.string(), random(), random());
  try {
    if (!WriteAll(Create(partial, O_EXCL), value) || rename(partial.c_str(), path.c_str()) != 0) {
      FailOn("write", path);
    }
  } catch (const Error&) {
    unlink(partial.c_str());
    ledger.Change(key[0], -static_cast<int64_t>(bytes));
    std::ignore = ledger.Save();
    throw;
  }
  return true;
}

bool DiskStore::Remove(const Key& key) {
  CheckFolder();
  const fs::path path = PathOf(key);
  if (std::remove(path.c_str()) == 0) return true;
  if (errno != ENOENT) FailOn("remove", path);
  return false;
}

void DiskStore::MakeRoom(DiskLedger& ledger, const Key& key, uint64_t bytes) const {
  const Clock::time_point deadline = Clock::now() + kEvictionTime;
  const auto has_time = [&] { return Clock::now() < deadline; };
  std::vector<File> files;
  for (int shard = 0; shard < kShards; ++shard) {
    if (shard == key[0] ? ledger.IsStale(shard) : ledger.IsUnknown(shard) && has_time()) {
      ledger.Set(shard, ListShard(folder_, shard, files));
    }
  }

  for (int shard = key[1]; ledger.total() + bytes > max_bytes_ && has_time();) {
    files.clear();
    const uint64_t believed = ledger.total();
    uint64_t sampled = 0;
    for (int listed = 0; listed < kShards && files.size() < kEvictionSample && has_time();
         ++listed) {
      const uint64_t in_shard = ListShard(folder_, shard, files);
      ledger.Set(shard, in_shard);
      sampled += in_shard;
      shard = (shard + 1) % kShards;
    }
    // A cleaner has been here. What it freed in other shards may be room enough.
    if (ledger.total() < believed) continue;

    // Going a little below the bound spares the next writes this search.
    const uint64_t goal = max_bytes_ - std::min(max_bytes_, sampled / 8);
    std::ranges::sort(files, {}, &File::used);
    for (size_t i = 0; i < (files.size() + 1) / 2 && ledger.total() + bytes > goal; ++i) {
      const File& file = files[i];
      if (unlink(file.path.c_str()) == 0)
        ledger.Change(file.shard, -static_cast<int64_t>(file.bytes));
    }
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
    ListShard(folder_, shard, files);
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
    ListShard(folder_, shard, files);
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
