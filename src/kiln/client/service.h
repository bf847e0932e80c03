#pragma once

#include "kiln/client/client.h"
#include "kiln/client/exchange.h"

// The calls of kiln.v1.Compiler, each as an errand.
namespace kiln::client {

// Graphs to compile.
struct Order {
  std::span<const Program> programs;
  Target target;
  CompileOptions options;
  std::vector<size_t> left;  // The indexes that have no outcome yet.
};

// Reports what the service decides, and takes that out of `order.left`. It fails if any is left.
std::optional<Failure> CompileOnService(Order& order, const Client::OnResult& on_result,
                                        Replicas& replicas, const std::string& pin,
                                        const ClientOptions& options, const OnWait& on_wait);

// `request` is a serialized v1::ExplainRequest.
std::string ExplainOnService(const std::string& request, Replicas& replicas,
                             const ClientOptions& options);

// For what the caller can do without: it tries each replica of any build once, and throws rather
// than wait out an outage or a full queue. `take` says whether a reply is sound.
void AskInHaste(const char* method, std::string request,
                const std::function<bool(const std::string& reply)>& take, Replicas& replicas,
                const ClientOptions& options, const OnWait& on_wait = {});

void CheckHealthOfService(Replicas& replicas, const ClientOptions& options);

}  // namespace kiln::client
