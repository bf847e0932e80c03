#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "kiln/cache/store.h"

namespace kiln::test {

// A shared store in memory, which fails as it is told to.
class FaultyStore : public ArtifactStore {
 public:
  enum class Fault : uint8_t { kNone, kDown, kFull, kSilent, kSilentOnWrites };
  std::atomic<Fault> fault = Fault::kNone;
  std::atomic<int> latency_ms = 0;
  std::atomic<int> bytes_each_ms = 0;  // What arrives while that latency passes.
  std::atomic<int> calls = 0;
  std::atomic<int> leases = 0;  // Taken or renewed.
  std::atomic<int> releases = 0;

  Origin origin() const override { return Origin::kShared; }
  uint64_t bytes_received() const override { return received_; }

  std::optional<std::string> Get(const Key& key) override {
    const auto lock = Enter(/*writes=*/false);
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }
  std::optional<std::string> Add(const Key& key, const std::string& value) override {
    while (fault == Fault::kSilentOnWrites) std::this_thread::sleep_for(Duration(1));
    const auto lock = Enter(/*writes=*/true);
    return values_.emplace(key, value).second ? std::nullopt : std::optional(values_[key]);
  }
  bool Replace(const Key& key, const std::string& value) override {
    const auto lock = Enter(/*writes=*/true);
    values_[key] = value;
    return true;
  }
  bool Remove(const Key& key) override {
    const auto lock = Enter(/*writes=*/true);
    return values_.erase(key) > 0;
  }
  bool Lease(const Key& /*key*/) override {
    const auto lock = Enter(/*writes=*/true);
    return ++leases > 0;
  }
  void Release(const Key& /*key*/) override { ++releases; }

 private:
  std::unique_lock<std::mutex> Enter(bool writes) {
    ++calls;
    for (int left = latency_ms; left > 0 || fault == Fault::kSilent; left -= 10) {
      std::this_thread::sleep_for(Duration(10));
      received_ += 10 * bytes_each_ms;
    }
    if (fault == Fault::kDown || (writes && fault == Fault::kFull)) throw std::runtime_error("no");
    return std::unique_lock(mutex_);
  }

  std::atomic<uint64_t> received_ = 0;
  std::mutex mutex_;
  std::map<Key, std::string> values_;
};

}  // namespace kiln::test
