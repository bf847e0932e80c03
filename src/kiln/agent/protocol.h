#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/base/dtype.h"
#include "kiln/base/error.h"
#include "kiln/base/process.h"

// What crosses the pipe to `kiln agent`. A request is a header, then the bytes of each graph. Each
// graph gets one reply: a header, then an artifact or a text. An empty request is a ping, and is
// sent back.
namespace kiln::agent {

// A tensor that a caller is about to pass.
struct Example {
  DType dtype = kF32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In elements. Empty means row-major.
  std::vector<bool> varying;     // By axis: whether later calls will have other strides.
};

enum class GraphFormat : uint8_t { kJson, kRegion, kProtobuf };

// One graph of a request.
struct Job {
  std::string_view bytes;
  GraphFormat format = GraphFormat::kJson;
  std::optional<std::vector<Example>> examples;  // They give the strides, and a region's types.
  bool bind = false;                             // Whether they also fix the symbols.
};

// The last three have one job, whose bytes are the trace that is put, or empty. A lease lasts until
// a put, the end of its claim, or the end of the agent.
enum class Verb : uint8_t { kCompile, kExplain, kHash, kGrad, kClaimTrace, kPutTrace, kEndClaim };

// By server, the build of the compiler that a process uses.
using Builds = std::map<std::string, std::string>;

struct Request {
  Verb verb = Verb::kCompile;
  std::vector<Job> jobs;
  std::string target;                 // In full, such as cuda:sm_90.
  std::optional<std::string> server;  // Else KILN_SERVER. Empty compiles locally.
  bool cache = true;
  std::vector<std::string> wrt;  // For kGrad.
  bool passes = false;           // This and the next three are for kExplain.
  bool ir = false;
  bool code = false;
  bool picture = false;
  std::string trace_key;
  std::string claim;  // Random. It ties a put or an end to its claim.
  uint32_t artifact_abi = 0;
  Builds builds;
};

// Only kCompile and the verbs of traces give more than a payload. A trace that missed has no
// origin.
struct Answer {
  std::string payload;
  std::string key;
  std::string origin;
  std::string fingerprint;
  uint64_t fallbacks = 0;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Builds builds;
  std::string trouble;  // With the storage of traces.
  bool leased = false;
};

struct Reply {
  size_t job = 0;
  std::variant<Answer, Error> outcome;
};

// The request's first part. The jobs' bytes follow it.
std::string EncodeHeader(const Request& request);
// The jobs point into `message`. Throws kIncompatible for another version's request.
Request DecodeRequest(const Message& message);

Message Encode(Reply reply);
Reply DecodeReply(Message message);

}  // namespace kiln::agent
