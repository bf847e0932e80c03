#include "kiln/client/resolver.h"

#include <netdb.h>

#include <array>
#include <thread>

#include "kiln/rpc/transport.h"

namespace kiln::client {
namespace {

Resolution LookUp(const std::string& address, int flags) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  const std::string port = address.substr(colon + 1);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int failure = getaddrinfo(host.c_str(), nullptr, &hints, &first); failure != 0) {
    return Error(ErrorCode::kUnavailable,
                 Format("the server {} is unavailable: cannot resolve its name: {}", Quote(address),
                        gai_strerror(failure)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<std::string> targets;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> digits{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, digits.data(), digits.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0) {
      continue;
    }
    std::string ip = digits.data();
    if (const size_t zone = ip.find('%'); zone != std::string::npos) ip.insert(zone + 1, "25");
    targets.push_back(entry->ai_family == AF_INET6 ? Format("ipv6:[{}]:{}", ip, port)
                                                   : Format("ipv4:{}:{}", ip, port));
  }
  return targets;
}

}  // namespace

std::shared_future<Resolution> Resolve(const std::string& address) {
  const auto promise = std::make_shared<std::promise<Resolution>>();
  const Resolution literal =
      rpc::SocketPath(address) ? std::vector{address} : LookUp(address, AI_NUMERICHOST);
  std::shared_future<Resolution> future = promise->get_future();
  const auto look_up = [promise, address] { promise->set_value(LookUp(address, 0)); };
  if (!std::holds_alternative<Error>(literal)) {
    promise->set_value(literal);
    return future;
  }
  try {
    std::thread(look_up).detach();
  } catch (const std::system_error&) {
    look_up();
  }
  return future;
}

}  // namespace kiln::client
