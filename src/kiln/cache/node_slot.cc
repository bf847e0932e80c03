#include "kiln/cache/node_slot.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <random>
#include <thread>

#include "kiln/base/format.h"

namespace kiln {
namespace {

// The name is all of `sun_path`, and its first byte is zero.
sockaddr_un AddressOf(int slot) {
  sockaddr_un address{.sun_family = AF_UNIX};
  Format("kiln-worker-{}-{}", geteuid(), slot)
      .copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

}  // namespace

NodeSlot::NodeSlot(int count, Duration patience, const std::atomic<bool>& stopping)
    : socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  const auto try_slot = [this](int slot) {
    const sockaddr_un address = AddressOf(slot);
    return bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
           errno != EADDRINUSE;
  };
  const Clock::time_point deadline = Clock::now() + patience;
  for (int slot = 0; !try_slot(slot) && !stopping && Clock::now() < deadline;) {
    if (++slot < count) continue;
    // Knocks at one. A knock that is lost is soon repeated.
    const sockaddr_un held = AddressOf(static_cast<int>(std::random_device()() % count));
    const FileDescriptor knocker(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    sendto(knocker.get(), "", 1, MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&held),
           sizeof held);
    std::this_thread::sleep_for(kPoll);
    slot = 0;
  }
  taken_at_ = Clock::now();
}

bool NodeSlot::IsWanted() const {
  bool wanted = false;
  for (char knock = 0; recv(socket_.get(), &knock, 1, 0) > 0;) wanted = true;
  return wanted;
}

}  // namespace kiln
