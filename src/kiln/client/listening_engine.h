#pragma once

#include <atomic>
#include <chrono>
#include <memory>

namespace grpc {
class ChannelArguments;
}

namespace kiln::client {

using LastHeard = std::atomic<std::chrono::steady_clock::time_point>;

// Has a channel set `last_heard` whenever bytes arrive. gRPC's keepalive cannot stand in for this:
// a ping's answer queues behind the data on a slow link, and a proxy answers for a dead server.
void ListenForBytes(grpc::ChannelArguments& arguments, std::shared_ptr<LastHeard> last_heard);

}  // namespace kiln::client
