#pragma once

#include <future>
#include <string>
#include <variant>
#include <vector>

#include "kiln/base/error.h"

namespace kiln::client {

// gRPC's notation for each address, such as "ipv4:192.0.2.7:50051".
using Resolution = std::variant<std::vector<std::string>, Error>;

// Looks up HOST:PORT as every other program on the machine does, which gRPC's own resolver does
// not. A lookup cannot be interrupted, so it runs on a thread that the caller may walk away from.
std::shared_future<Resolution> Resolve(const std::string& address);

}  // namespace kiln::client
