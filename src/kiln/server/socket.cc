#include "kiln/server/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstdlib>
#include <filesystem>

#include "kiln/base/error.h"
#include "kiln/base/file_descriptor.h"
#include "kiln/base/setting.h"

namespace kiln::server {

std::string DefaultAddress() {
  const std::optional<std::string> runtime = Environment("XDG_RUNTIME_DIR");
  const std::string folder = runtime ? *runtime + "/kiln" : Format("/tmp/kiln-{}", geteuid());
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    Fail(ErrorCode::kDenied, "{} is not a private folder of ours; pass --listen", Quote(folder));
  }
  return "unix:" + folder + "/kiln.sock";
}

void CheckSocketIsFree(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) Invalid("--listen: {} exists and is not a socket", Quote(path));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const FileDescriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
    Fail(ErrorCode::kUnavailable, "a server already listens on {}; stop it, or pass --listen",
         Quote(path));
  }
}

std::string WithNumericHost(const std::string& address) {
  const size_t colon = address.rfind(':');
  const addrinfo wanted{.ai_family = AF_INET};
  addrinfo* found = nullptr;
  if (colon == std::string::npos ||
      getaddrinfo(address.substr(0, colon).c_str(), nullptr, &wanted, &found) != 0) {
    return address;
  }
  std::array<char, INET_ADDRSTRLEN> host{};
  inet_ntop(AF_INET, &reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_addr, host.data(),
            host.size());
  freeaddrinfo(found);
  return host.data() + address.substr(colon);
}

int CountConnections(const std::set<int>& ports, const std::set<std::string>& paths) {
  int count = 0;
  std::error_code ignored;
  for (const auto& item : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const auto fd = static_cast<int>(std::strtol(item.path().filename().c_str(), nullptr, 10));
    union {
      sockaddr any;
      sockaddr_in ip;  // IPv6 has its port in the same place.
      sockaddr_un local;
      sockaddr_storage room;
    } own{.room = {}};
    int listens = 0;
    socklen_t address_size = sizeof own;
    socklen_t flag_size = sizeof listens;
    if (getsockname(fd, &own.any, &address_size) != 0 ||
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_size) != 0 || listens != 0) {
      continue;
    }
    const bool ours = own.any.sa_family == AF_UNIX ? paths.contains(own.local.sun_path)
                                                   : ports.contains(ntohs(own.ip.sin_port));
    count += ours ? 1 : 0;
  }
  return count;
}

}  // namespace kiln::server
