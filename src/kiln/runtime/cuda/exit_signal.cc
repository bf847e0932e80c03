#include "kiln/runtime/cuda/exit_signal.h"

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>

#include "kiln/base/machine.h"

namespace kiln::cuda {
namespace {

struct ExitWords {
  std::once_flag pinned;
  PinnedMemory page;
  std::atomic<uint64_t> last_ticket = 0;
};

ExitWords& WordsOn(const Device& device) {
  static std::array<ExitWords, kMostDevices> words;
  return words[device.ordinal()];
}

}  // namespace

void PinExitWords(Device& device) {
  ExitWords& words = WordsOn(device);
  std::call_once(words.pinned, [&] {
    words.page = device.AllocatePinned(kPageBytes);
    std::memset(words.page.host, 0, kPageBytes);
  });
}

ExitSignal NewExitSignal(Device& device) {
  ExitWords& words = WordsOn(device);
  const uint64_t ticket = ++words.last_ticket;
  const uint64_t offset = ticket * sizeof(uint64_t) % kPageBytes;
  return {reinterpret_cast<uint64_t*>(words.page.host + offset), words.page.device + offset,
          ticket};
}

}  // namespace kiln::cuda
