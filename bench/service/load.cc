// The clients of the service's benchmarks. run.py starts the servers, and passes them in KILN_*
// variables. Each mode prints one JSON object.

#include <grpcpp/create_channel.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/impl/proto_utils.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <latch>
#include <numeric>
#include <thread>

#include "kiln/cache/entry.h"
#include "kiln/client/client.h"
#include "kiln/client/recording.h"
#include "kiln/graph/builder.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/transport.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;
using Action = std::function<void()>;

constexpr int kKernels = 200;

// Distinct fused kernels, of the kinds that a transformer has.
Program KernelNumber(int number) {
  GraphBuilder g;
  const int64_t width = 512 + 64 * (number / 4);
  const auto x = Cast(g.Input("x", kBF16, {"rows", width}), kF32);
  const auto w = Cast(g.Input("w", kBF16, {width}), kF32);
  const auto result = [&] {
    if (number % 4 == 0) return x * Rsqrt(Mean(x * x, -1, kKeepDim) + 1e-6) * w;
    if (number % 4 == 1) return GeluTanh(x + w);
    if (number % 4 == 2) return Silu(x) * w;
    const auto weights = Exp(x + w - Max(x + w, -1, kKeepDim));
    return weights / Sum(weights, -1, kKeepDim);
  };
  g.Output("y", Cast(result(), kBF16));
  return g.Build();
}

std::vector<Program> Kernels(int first, int count) {
  std::vector<Program> kernels;
  for (int i = first; i < first + count; ++i) kernels.push_back(KernelNumber(i));
  return kernels;
}

// What a rank asks for at its start: the graphs in the folder RECORDINGS, if that is set.
std::vector<Program> KernelsOfJob() {
  const std::optional<std::string> folder = Environment("RECORDINGS");
  if (!folder) return Kernels(0, kKernels);
  std::vector<Program> kernels;
  for (const auto& item : std::filesystem::directory_iterator(*folder)) {
    kernels.push_back(ReadRecording(item.path()).program);
  }
  return kernels;
}

double SecondsOf(const Action& action) {
  const Clock::time_point start = Clock::now();
  action();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// From when all the threads are ready to when the last has finished.
double SecondsOnThreads(int count, const std::function<void(int)>& work) {
  std::latch ready(count + 1);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      ready.arrive_and_wait();
      work(i);
    });
  }
  return SecondsOf([&] {
    ready.arrive_and_wait();
    threads.clear();
  });
}

void Batch(Client& client, std::span<const Program> kernels) {
  client.CompileBatch(kernels, Target::Host(), [](size_t, const CompileOutcome& outcome) {
    if (const Error* error = std::get_if<Error>(&outcome)) throw *error;
  });
}

double ResidentMib() {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 0x1p20;
}

// One rank that compiles for itself, on one core.
void Alone() {
  Client client({.server = "", .workers = {.workers = 1}});
  client.CheckHealth();
  const std::vector<Program> kernels = KernelsOfJob();
  size_t bytes = 0;
  const double seconds = SecondsOf([&] {
    for (const Program& kernel : kernels) {
      bytes += client.CompileArtifact(kernel, Target::Host(), {.cache = false}).artifact->size();
    }
  });
  std::cout << Format(R"({{"seconds": {}, "artifact_bytes": {}}})", seconds,
                      bytes / kernels.size());
}

// Each rank is a thread with its own client, and its own connection to one of the replicas.
void Ranks(int count, bool batched, std::span<const std::string> replicas) {
  const std::vector<Program> kernels = KernelsOfJob();
  // Real ranks have machines of their own, so these yield to the servers and to gRPC's threads,
  // which this channel starts.
  constexpr int kRankNiceness = 19;
  const auto unused = grpc::CreateChannel(replicas[0], grpc::InsecureChannelCredentials());
  std::atomic<int> errors = 0;
  std::vector<std::unique_ptr<Client>> clients(count);
  const double seconds = SecondsOnThreads(count, [&](int rank) {
    setpriority(PRIO_PROCESS, 0, kRankNiceness);
    try {
      clients[rank] = std::make_unique<Client>(ClientOptions{
          .server = replicas[rank % replicas.size()], .no_fallback = true, .always_ask = true});
      if (batched) return Batch(*clients[rank], kernels);
      for (const Program& kernel : kernels) clients[rank]->CompileArtifact(kernel, Target::Host());
    } catch (const Error& error) {
      if (errors++ == 0) std::cerr << error.what() << "\n";
    }
  });
  std::cout << Format(R"({{"seconds": {}, "errors": {}}})", seconds, errors.load());
}

// As a generated stub calls. The health check has no stub, and is the empty call.
template <typename Request, typename Response>
void CallOn(grpc::Channel& channel, const char* name, const Request& request, Response& response) {
  grpc::ClientContext context;
  const grpc::internal::RpcMethod method(name, grpc::internal::RpcMethod::NORMAL_RPC);
  using Base = grpc::protobuf::MessageLite;
  const grpc::Status status = grpc::internal::BlockingUnaryCall<Request, Response, Base, Base>(
      &channel, method, &context, request, &response);
  KILN_CHECK(status.ok());
}

// The actions take turns, so that a noisy moment costs them all alike.
std::vector<double> MedianMicroseconds(const std::vector<Action>& actions, int rounds) {
  std::vector<std::vector<double>> samples(actions.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < actions.size(); ++i) samples[i].push_back(SecondsOf(actions[i]));
  }
  std::vector<double> medians;
  for (std::vector<double>& seconds : samples) {
    std::ranges::sort(seconds);
    medians.push_back(seconds[rounds / 2] * 1e6);
  }
  return medians;
}

double PerSecond(const Action& action) {
  constexpr int kThreads = 16;
  constexpr int kCallsEach = 1500;
  return kThreads * kCallsEach / SecondsOnThreads(kThreads, [&](int) {
           for (int i = 0; i < kCallsEach; ++i) action();
         });
}

void Hits() {
  const ClientOptions options{.no_fallback = true, .always_ask = true};
  Client client(options);
  const std::vector<Program> kernels = Kernels(0, kKernels);
  Batch(client, kernels);

  const auto channel =
      grpc::CreateChannel(options.server, rpc::ClientCredentials(options.server, options.security));
  v1::CompileRequest request;
  ToProto(kernels[0], request.mutable_program());
  request.set_target(Target::Host().ToString());
  const Action empty = [&] {
    v1::ListOpsRequest nothing;
    CallOn(*channel, "/grpc.health.v1.Health/Check", v1::ListOpsRequest(), nothing);
  };
  const Action hit = [&] {
    v1::CompileResponse response;
    CallOn(*channel, "/kiln.v1.Compiler/Compile", request, response);
    KILN_CHECK(BytesOf(Sha256(response.artifact())) == response.artifact_sha256());
  };
  const Action sdk_hit = [&] { client.CompileArtifact(kernels[0], Target::Host()); };

  const std::vector<double> times = MedianMicroseconds({empty, hit, sdk_hit}, 3000);
  const double batched = MedianMicroseconds({[&] { Batch(client, kernels); }}, 100)[0] / kKernels;
  std::cout << Format(R"({{"empty_us": {}, "hit_us": {}, "sdk_hit_us": {}, "batched_us": {},)"
                      R"( "empty_per_s": {}, "hits_per_s": {}, "sdk_hits_per_s": {}}})",
                      times[0], times[1], times[2], batched, PerSecond(empty), PerSecond(hit),
                      PerSecond(sdk_hit));
}

// Gets, loads and unloads distinct kernels. Prints a line after each thousand.
void Churn(int count) {
  constexpr int kStep = 1000;
  Client client({.no_fallback = true, .always_ask = true});
  for (int first = 0; first < count; first += kStep) {
    client.CompileBatch(Kernels(first, kStep), Target::Host(), [](size_t, CompileOutcome outcome) {
      const Kernel loaded(*std::get<Compiled>(outcome).artifact);
    });
    std::cout << Format(R"({{"done": {}, "mib": {}}})", first + kStep, ResidentMib()) << '\n'
              << std::flush;
  }
}

}  // namespace
}  // namespace kiln

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string& mode = words.at(0);
  if (mode == "alone") {
    kiln::Alone();
  } else if (mode == "hits") {
    kiln::Hits();
  } else if (mode == "churn") {
    kiln::Churn(std::stoi(words.at(1)));
  } else {
    kiln::Ranks(std::stoi(words.at(1)), mode == "batched", std::span(words).subspan(2));
  }
}
