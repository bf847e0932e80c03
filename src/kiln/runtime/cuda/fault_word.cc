#include "kiln/runtime/cuda/fault_word.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "kiln/runtime/cuda/driver.h"
#include "kiln/runtime/executor.h"

namespace kiln::cuda {
namespace {

// The fault, and then a flag by which one thread claims the assertion.
constexpr size_t kWordBytes = 2 * sizeof(uint32_t);
constexpr std::chrono::milliseconds kWatchPeriod(500);
constexpr int kSightingsToReport = 2;
constexpr int kFaultExitStatus = 3;  // As `kiln run` has it.

std::atomic_ref<uint32_t> AtomicOf(const PinnedMemory& word) {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(word.host));
}

}  // namespace

// Knows every fault word, and the pinned memory that they reuse.
class FaultWatch {
 public:
  static FaultWatch& Get() {
    static auto& watch = *new FaultWatch;  // Its thread outlives static objects.
    return watch;
  }

  void Add(FaultWord& word) {
    const std::scoped_lock lock(mutex_);
    Device& device = word.device_;
    const auto unused = unused_.extract(&device);
    word.word_ = unused ? unused.mapped() : device.AllocatePinned(kWordBytes);
    std::memset(word.word_.host, 0, kWordBytes);
    words_.insert(&word);
  }

  void Assert(FaultWord& word, const std::string& label) {
    const std::scoped_lock lock(mutex_);
    std::string text = label + ":";
    for (const std::string& message : word.messages_) {
      text += (&message == word.messages_.data() ? " " : ", or ") + message;
    }
    uint64_t& address = texts_[{&word.device_, text}];
    if (address == 0) {
      const PinnedMemory memory = word.device_.AllocatePinned(text.size() + 1);
      std::memcpy(memory.host, text.c_str(), text.size() + 1);
      address = memory.device;
    }
    word.assertion_ = address;
    word.prefix_ = label + ": ";
  }

  void Remove(FaultWord& word) {
    const std::scoped_lock lock(mutex_);
    words_.erase(&word);
    unused_.emplace(&word.device_, word.word_);
  }

 private:
  FaultWatch() {
    // The thread and the exit handler run this library's code, so it must never be unloaded.
    if (Dl_info self{}; dladdr(&kWatchPeriod, &self) != 0) {
      dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    }
    std::thread([this] { Watch(); }).detach();
    // It runs before the driver's own handlers, which were registered earlier.
    on_exit([](int status, void*) { Get().Finish(status); }, nullptr);
  }

  static void Print(const FaultWord& word, uint32_t fault) {
    std::fprintf(stderr, "kiln: a kernel on GPU %d faulted, and its outputs are wrong: %s\n",
                 word.device_.ordinal(), word.Describe(fault).c_str());
  }

  [[noreturn]] void Watch() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    while (true) {
      std::this_thread::sleep_for(kWatchPeriod);
      const std::scoped_lock lock(mutex_);
      for (FaultWord* word : words_) {
        const uint32_t fault = word->Peek();
        word->sightings_ = fault == 0 ? 0 : std::min(word->sightings_, kSightingsToReport) + 1;
        if (word->sightings_ == kSightingsToReport) Print(*word, fault);
      }
    }
  }

  void Finish(int status) {
    if (!Driver::IsUsable()) return;
    std::unique_lock lock(mutex_);
    std::set<const Device*> devices;
    for (const FaultWord* word : words_) devices.insert(&word->device_);
    // A process that is failing anyway may have work that will never end.
    if (status != 0) devices.clear();
    for (const Device* device : devices) {
      try {
        device->Wait();
      } catch (const Error&) {
        continue;  // A context that has ended has nothing left to run.
      }
    }
    bool fails = false;
    for (const FaultWord* word : std::exchange(words_, {})) {
      const uint32_t fault = word->Peek();
      if (fault == 0) continue;
      if (word->sightings_ < kSightingsToReport) Print(*word, fault);
      fails = fails || word->assertion_ == 0;  // The program may have caught an assertion.
    }
    lock.unlock();
    // glibc goes on with the remaining handlers, and ends with the new status.
    if (fails && status == 0) std::exit(kFaultExitStatus);
  }

  std::mutex mutex_;
  std::set<FaultWord*> words_;
  std::multimap<const Device*, PinnedMemory> unused_;
  std::map<std::pair<const Device*, std::string>, uint64_t> texts_;
};

FaultWord::FaultWord(Device& device, std::vector<std::string> messages)
    : device_(device), messages_(std::move(messages)) {
  FaultWatch::Get().Add(*this);
}

FaultWord::~FaultWord() { FaultWatch::Get().Remove(*this); }

void FaultWord::Assert(const std::string& label) { FaultWatch::Get().Assert(*this, label); }

std::string FaultWord::Describe(uint32_t fault) const {
  return prefix_ + FaultMessage(messages_, fault);
}

uint32_t FaultWord::Peek() const { return AtomicOf(word_).load(std::memory_order_relaxed); }

std::optional<std::string> FaultWord::Take() {
  const uint32_t fault = IsSet() ? AtomicOf(word_).exchange(0) : 0;
  if (fault == 0) return std::nullopt;
  return Describe(fault);
}

}  // namespace kiln::cuda
