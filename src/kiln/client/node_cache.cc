#include "kiln/client/node_cache.h"

#include <sstream>

#include "kiln/cache/disk_store.h"
#include "kiln/runtime/artifact.h"

namespace kiln::client {
namespace {

std::string_view TakeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

Duration UnixTime() {
  return std::chrono::duration_cast<Duration>(std::chrono::system_clock::now().time_since_epoch());
}

}  // namespace

std::string ScopeOf(const std::string& server) {
  std::set<std::string> names;
  std::istringstream list(server);
  for (std::string name; std::getline(list, name, ',');) names.insert(name);
  return Format("{}\n{}\n", kArtifactAbi, Join(std::vector(names.begin(), names.end())));
}

NodeCache::NodeCache(const ClientOptions& options, Warn warn)
    : scope_(ScopeOf(options.server)),
      warn_(std::move(warn)),
      memory_(options.stores.memory_cache.bytes) {
  if (options.stores.disk_cache.bytes == 0) return;
  CacheObserver& observer = *this;
  disk_.emplace(std::make_shared<DiskStore>(options.stores), observer, options.stores.store_retry);
}

Key NodeCache::KeyOf(std::string_view name) const {
  return Sha256(std::string(scope_).append(name));
}

std::optional<Compiled> NodeCache::Find(const Key& key) {
  if (std::optional<Compiled> compiled = memory_.Find(key)) return compiled;
  const EntryPtr entry = disk_ ? disk_->Find(key) : nullptr;
  if (!entry) return std::nullopt;
  std::string_view bytes = entry->artifact;
  Compiled compiled{.origin = Origin::kDisk};
  compiled.key = TakeLine(bytes);
  compiled.fingerprint = TakeLine(bytes);
  compiled.artifact = std::make_shared<const std::string>(bytes);
  Remember(key, compiled);
  return compiled;
}

void NodeCache::Keep(const Key& key, const Compiled& compiled) {
  Remember(key, compiled);
  if (!disk_) return;
  disk_->Publish(
      MakeEntry(key, Format("{}\n{}\n", compiled.key, compiled.fingerprint) + *compiled.artifact));
}

bool NodeCache::HasCompiled(const KeyParts& parts) { return disk_ && disk_->Find(parts.ToKey()); }

std::optional<NodeCache::Note> NodeCache::Read(const Key& key) {
  const EntryPtr entry = disk_ ? disk_->Find(key) : nullptr;
  if (!entry) return std::nullopt;
  std::string_view text = entry->artifact;
  const Duration written(std::strtoll(std::string(TakeLine(text)).c_str(), nullptr, 10));
  return Note{std::string(text), std::chrono::abs(UnixTime() - written)};
}

void NodeCache::Write(const Key& key, const std::string& text) {
  if (!disk_) return;
  disk_->Remove(key);
  disk_->Publish(MakeEntry(key, Format("{}\n{}", UnixTime().count(), text)));
}

bool NodeCache::Lease(const Key& key) { return !disk_ || disk_->Lease(key).value_or(true); }

void NodeCache::Release(const Key& key) {
  if (disk_) disk_->Release(key);
}

void NodeCache::Remember(const Key& key, Compiled compiled) {
  compiled.origin = Origin::kMemory;
  const size_t bytes =
      compiled.artifact->size() + compiled.key.size() + compiled.fingerprint.size();
  memory_.Put(key, std::move(compiled), bytes);
}

void NodeCache::OnStoreError(Origin /*store*/, const std::string& message) {
  warn_("disk", Format("the disk cache (--cache-dir) failed: {}", message));
}

bool Leases::Take(const Key& key) {
  if (!node_.Lease(key)) return false;
  keys_.insert(key);
  return true;
}

void Leases::Release(const Key& key) {
  if (keys_.erase(key) > 0) node_.Release(key);
}

void Leases::ReleaseAll() {
  for (const Key& key : std::exchange(keys_, {})) node_.Release(key);
}

void Leases::OnWait(bool healthy) {
  if (!healthy) return ReleaseAll();
  if (Clock::now() < renewed_ + kLeaseLife / 5) return;
  renewed_ = Clock::now();
  for (const Key& key : keys_) node_.Lease(key);
}

}  // namespace kiln::client
