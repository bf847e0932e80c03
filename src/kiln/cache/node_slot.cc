#include "kiln/cache/node_slot.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <random>
#include <thread>

#include "kiln/base/format.h"

namespace kiln {
namespace {

constexpr Duration kLongestSilence(5'000);
constexpr Duration kKnockLife(1'000);

FileDescriptor MakeSocket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// The name is all of `sun_path`, and its first byte is zero.
sockaddr_un AddressOf(int slot) {
  sockaddr_un address{.sun_family = AF_UNIX};
  Format("kiln-worker-{}-{}", geteuid(), slot)
      .copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

}  // namespace

NodeSlot::NodeSlot(int count, Duration patience, const std::atomic<bool>& stopping)
    : socket_(MakeSocket()) {
  const auto take_any = [&] {
    for (int slot = 0; slot < count; ++slot) {
      const sockaddr_un name = AddressOf(slot);
      const auto* address = reinterpret_cast<const sockaddr*>(&name);
      if (bind(socket_.get(), address, sizeof name) == 0 || errno != EADDRINUSE) return true;
    }
    return false;
  };
  // Binding to no name gives it one, to be answered at.
  const FileDescriptor knocker = MakeSocket();
  const sockaddr nameless{.sa_family = AF_UNIX};
  std::ignore = bind(knocker.get(), &nameless, sizeof nameless.sa_family);

  const Clock::time_point start = Clock::now();
  for (Clock::time_point heard = start; !take_any() && !stopping;) {
    const sockaddr_un held = AddressOf(static_cast<int>(std::random_device()() % count));
    sendto(knocker.get(), "", 1, MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&held),
           sizeof held);
    std::this_thread::sleep_for(kPoll);
    for (char answer = 0; recv(knocker.get(), &answer, 1, 0) > 0;) heard = Clock::now();
    if (Clock::now() > std::min(start + patience, heard + kLongestSilence)) break;
  }
  taken_at_ = Clock::now();
}

void NodeSlot::AnswerKnocks() {
  while (true) {
    sockaddr_un name{};
    auto* sender = reinterpret_cast<sockaddr*>(&name);
    socklen_t size = sizeof name;
    char knock = 0;
    if (recvfrom(socket_.get(), &knock, 1, 0, sender, &size) <= 0) return;
    sendto(socket_.get(), "", 1, MSG_NOSIGNAL, sender, size);
    knocked_at_ = Clock::now();
  }
}

bool NodeSlot::IsWanted() {
  AnswerKnocks();
  return Clock::now() < knocked_at_ + kKnockLife;
}

}  // namespace kiln
