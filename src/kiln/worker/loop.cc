#include "kiln/worker/loop.h"

#include <sys/prctl.h>

#include <fstream>

#include "kiln/base/error.h"
#include "kiln/base/process.h"
#include "kiln/cache/failure.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/jit/compiler.h"
#include "kiln/jit/toolchain/fingerprint.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/wire.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.pb.h"
#include "kiln/worker/explain.h"
#include "kiln/worker/request.h"

namespace kiln {
namespace {

Program ParseProgram(const std::string& bytes) {
  v1::Program message;
  KILN_CHECK(message.ParseFromString(bytes));
  return FromProto(message);
}

std::string AnswerExplain(const std::string& bytes) {
  v1::ExplainRequest request;
  rpc::ParseWithinLimits(bytes, request);
  const Target target = TargetOfRequest(request.target());
  const Program canonical = Canonicalize(FromProto(request.program()));
  if (request.picture()) return DrawKernels(canonical, target);
  if (request.has_other()) {
    return ExplainDifference(canonical, Canonicalize(FromProto(request.other())), target);
  }
  return Explain(canonical, target,
                 {.ir = request.ir(), .code = request.code(), .passes = request.passes()});
}

std::string Answer(const std::string& verb, const Target& target, const std::string& payload) {
  if (verb == worker_protocol::kCompile) return Compile(ParseProgram(payload), target);
  if (verb == worker_protocol::kCompileRequest)
    return Compile(DecodeRequest(payload).canonical, target);
  if (verb == worker_protocol::kSummarize) return RequestSummary::Of(payload).Serialize();
  if (verb == worker_protocol::kExplain) return AnswerExplain(payload);
  if (verb == worker_protocol::kWarmUp) WarmUp(target);
  return {};
}

Message Reply(const Message& request) {
  try {
    const std::string& verb = request[1];
    const Target target = Target::Parse(request[2]);
    // An explanation needs no NVRTC, and a CUDA fingerprint does.
    std::string fingerprint = verb == worker_protocol::kExplain ? "" : Fingerprint(target.kind);
    return {request[0], "0", std::move(fingerprint), Answer(verb, target, request[3])};
  } catch (const std::exception& exception) {
    const Error error = AsError(exception);
    return {request[0], std::to_string(static_cast<int>(error.code())), "", error.what()};
  }
}

}  // namespace

void ServeCompiles() {
  Pipe pipe = Pipe::ToParent();
  prctl(PR_SET_NAME, "kiln-worker");
  // If the machine runs out of memory, the kernel should take a worker before anything else.
  std::ofstream("/proc/self/oom_score_adj") << 1000;

  const std::string abi = std::to_string(kArtifactAbi);
  if (!pipe.Send({worker_protocol::kGreeting, abi, Fingerprint(Target::Kind::kHost)})) return;
  while (const std::optional<Message> request = pipe.Receive()) {
    KILN_CHECK(request->size() == 4);
    const Message reply = Reply(*request);
    if (!pipe.Send({reply[0], reply[1], reply[2], reply[3]})) return;
  }
}

}  // namespace kiln
