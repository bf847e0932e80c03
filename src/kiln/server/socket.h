#pragma once

#include <set>
#include <string>

namespace kiln::server {

// A Unix socket in a folder that only this user can enter, which it makes if need be.
std::string DefaultAddress();

// Throws if a server listens on the socket, or if the path is a file of another kind. gRPC would
// take a live server's socket without a word.
void CheckSocketIsFree(const std::string& path);

// HOST:PORT with the host's IPv4 address in place of its name, if it has one.
std::string WithNumericHost(const std::string& address);

// How many clients this process has on these TCP ports and Unix sockets. gRPC does not tell.
int CountConnections(const std::set<int>& ports, const std::set<std::string>& paths);

}  // namespace kiln::server
