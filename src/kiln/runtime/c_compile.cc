// The half of the C API that compiles.

#include <chrono>
#include <memory>
#include <vector>

#include "kiln/agent/connection.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/c_boundary.h"
#include "kiln/runtime/kernel.h"

// A failure's message is its payload.
struct KilnArtifactStorage : kiln::agent::Answer {};

namespace kiln::c {
namespace {

using agent::GraphFormat;

static_assert(KILN_FORMAT_JSON == static_cast<int>(GraphFormat::kJson));
static_assert(KILN_FORMAT_REGION == static_cast<int>(GraphFormat::kRegion));
static_assert(KILN_FORMAT_PROTOBUF == static_cast<int>(GraphFormat::kProtobuf));

agent::Example ExampleOf(const DLTensor& tensor, size_t position) {
  const std::optional<DType> dtype = FromDLPack(tensor.dtype);
  if (!dtype) Invalid("example {} has a dtype that kiln lacks", position);
  if (tensor.ndim < 0 || tensor.ndim > KILN_MAX_RANK) {
    Invalid("example {} has rank {}, but a tensor has from 0 to {} axes", position, tensor.ndim,
            KILN_MAX_RANK);
  }
  const std::span shape = ListOf(tensor.shape, tensor.ndim, "an example's shape");
  if (!CheckedElementCount(shape)) {
    Invalid("example {} has shape {}, but a tensor has from 0 to 2^48 - 1 elements", position,
            ListToString(shape));
  }
  agent::Example example{*dtype, {shape.begin(), shape.end()}};
  if (tensor.strides != nullptr)
    example.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  return example;
}

agent::Job JobOf(const KilnGraph& graph) {
  if (graph.format < KILN_FORMAT_JSON || graph.format > KILN_FORMAT_PROTOBUF) {
    Invalid("{} is not a graph format", graph.format);
  }
  agent::Job job{.bytes = BytesOf(graph.data, graph.size, "the graph's data"),
                 .format = static_cast<GraphFormat>(graph.format),
                 .bind = graph.keep_symbols == 0};
  if (graph.example_count == 0) return job;
  std::vector<agent::Example>& examples = job.examples.emplace();
  for (const DLTensor& tensor : ListOf(graph.examples, graph.example_count, "examples")) {
    examples.push_back(ExampleOf(tensor, examples.size()));
  }
  return job;
}

Target TargetOf(const char* name, std::span<const KilnGraph> graphs) {
  for (const KilnGraph& graph : graphs) {
    for (const DLTensor& example : std::span(graph.examples, graph.example_count)) {
      const auto [type, gpu] = example.device;
      if (type != kDLCUDA && type != kDLCUDAManaged) continue;
      return ResolveTarget(name != nullptr ? name : "cuda", gpu);
    }
  }
  return ResolveTarget(name != nullptr ? name : "host");
}

Pipe::Clock::time_point DeadlineAfter(double seconds) {
  constexpr double kForever = 1e9;  // Well within the clock's range.
  if (!(seconds >= 0)) Invalid("timeout_seconds is {}, but must be 0 or more", seconds);
  if (seconds == 0 || seconds > kForever) return Pipe::kNever;
  return Pipe::Clock::now() +
         std::chrono::ceil<Pipe::Clock::duration>(std::chrono::duration<double>(seconds));
}

std::vector<agent::Outcome> Ask(std::span<const KilnGraph> graphs,
                                const KilnCompileOptions& options) {
  const agent::Waiting waiting{.deadline = DeadlineAfter(options.timeout_seconds)};
  agent::Request request{.cache = options.no_cache == 0, .artifact_abi = kArtifactAbi};
  for (const KilnGraph& graph : graphs) request.jobs.push_back(JobOf(graph));
  request.target = TargetOf(options.target, graphs).ToString();
  if (options.server != nullptr) request.server = options.server;
  if (graphs.empty()) return {};
  return agent::Connection::OfThisProcess().Ask(std::move(request), waiting);
}

KilnArtifact Failure(KilnStatus status, std::string message) {
  auto* storage = new KilnArtifactStorage{{.payload = std::move(message)}};
  return {.status = status, .error = storage->payload.c_str(), .storage = storage};
}

KilnArtifact ArtifactOf(agent::Outcome outcome, const KilnCompileOptions& options) {
  if (const auto* error = std::get_if<Error>(&outcome)) {
    return Failure(static_cast<KilnStatus>(error->code()), error->what());
  }
  if (std::holds_alternative<agent::Late>(outcome)) {
    return Failure(KILN_DEADLINE_EXCEEDED,
                   Format("the kernel was not ready within {} s", options.timeout_seconds));
  }
  auto* storage = new KilnArtifactStorage{std::get<agent::Answer>(std::move(outcome))};
  return {.status = KILN_OK,
          .data = storage->payload.data(),
          .size = storage->payload.size(),
          .key = storage->key.c_str(),
          .origin = storage->origin.c_str(),
          .fingerprint = storage->fingerprint.c_str(),
          .fallbacks = storage->fallbacks,
          .storage = storage};
}

}  // namespace
}  // namespace kiln::c

using namespace kiln::c;

KilnStatus kiln_compile(const KilnGraph* graph, const KilnCompileOptions* options,
                        KilnArtifact* artifact) {
  return kiln_compile_batch(graph, 1, options, artifact);
}

KilnStatus kiln_compile_batch(const KilnGraph* graphs, size_t count,
                              const KilnCompileOptions* options, KilnArtifact* artifacts) {
  const KilnCompileOptions chosen = options != nullptr ? *options : KilnCompileOptions{};
  std::vector<kiln::agent::Outcome> outcomes;
  const KilnStatus asked = Guard([&] {
    ListOf(artifacts, count, "the place for the artifact");
    outcomes = Ask(ListOf(graphs, count, "the graph"), chosen);
  });
  if (artifacts == nullptr) return asked;

  KilnStatus first = asked;
  for (size_t i = 0; i < count; ++i) {
    artifacts[i] = {.status = KILN_INTERNAL, .error = "out of memory"};
    Guard([&] {
      artifacts[i] = asked == KILN_OK ? ArtifactOf(std::move(outcomes[i]), chosen)
                                      : Failure(asked, last_error);
    });
    if (first != KILN_OK || artifacts[i].status == KILN_OK) continue;
    first = artifacts[i].status;
    Guard([&] {
      last_error =
          count == 1 ? artifacts[i].error : kiln::Format("graph {}: {}", i, artifacts[i].error);
    });
  }
  return first;
}

void kiln_release(KilnArtifact* artifact) {
  if (artifact == nullptr) return;
  delete artifact->storage;
  *artifact = {};
}

KilnStatus kiln_cost(const void* artifact, size_t size, KilnCost* cost) {
  return Guard([&] {
    const std::optional<kiln::Cost> found = kiln::ReadCost(BytesOf(artifact, size, "artifact"));
    if (!found) kiln::Invalid("a kernel with symbols has no one cost: compile it with examples");
    Required(cost, "cost") = {found->launches, found->bytes, found->flops, found->microseconds};
  });
}
