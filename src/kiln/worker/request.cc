#include "kiln/worker/request.h"

#include <algorithm>

#include "kiln/base/error.h"
#include "kiln/cache/entry.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/wire.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln {
namespace {

constexpr size_t kMaxPinBytes = 256;

Program ProgramOf(const v1::CompileRequest& request) {
  Program program = FromProto(request.program());
  if (request.options().input_strides().empty()) return program;
  const size_t symbol_count = SignatureOf(program).symbols.size();
  std::vector<Shape> all_strides;
  for (const v1::Shape& input : request.options().input_strides()) {
    Shape& strides = all_strides.emplace_back();
    for (const v1::Extent& stride : input.extents())
      strides.push_back(FromProto(stride, symbol_count));
  }
  return WithStrides(std::move(program), all_strides);
}

}  // namespace

Target TargetOfRequest(const std::string& name) {
  if (name == "host" || name == "cuda") {
    Invalid(
        "the server cannot see the client's machine: name its target in full, such as "
        "host:x86-64-v3 or cuda:sm_90");
  }
  return Target::Parse(name);
}

DecodedRequest DecodeRequest(std::string_view bytes) {
  google::protobuf::Arena arena;
  auto& message = *google::protobuf::Arena::Create<v1::CompileRequest>(&arena);
  rpc::ParseWithinLimits(bytes, message);
  if (message.artifact_abi() != 0 && message.artifact_abi() != kArtifactAbi) {
    Fail(ErrorCode::kIncompatible, "the client loads artifact ABI {}, but this server makes ABI {}",
         message.artifact_abi(), kArtifactAbi);
  }
  const Target target = TargetOfRequest(message.target());
  return {Canonicalize(ProgramOf(message)), target,
          message.options().fingerprint().substr(0, kMaxPinBytes),
          !message.options().bypass_cache()};
}

RequestSummary RequestSummary::Of(std::string_view request) {
  DecodedRequest decoded = DecodeRequest(request);
  return {HashCanonical(decoded.canonical), decoded.target, std::move(decoded.pin),
          decoded.use_cache};
}

// The digest, a digit for `use_cache`, the target, a newline and the pin.
std::string RequestSummary::Serialize() const {
  return Format("{}{:d}{}\n{}", BytesOf(graph), use_cache, target.ToString(), pin);
}

RequestSummary RequestSummary::Parse(std::string_view bytes) {
  constexpr size_t kTargetStart = sizeof(Digest) + 1;
  const size_t newline = bytes.find('\n', kTargetStart);
  KILN_CHECK(newline != std::string_view::npos);
  RequestSummary summary{
      .target = Target::Parse(bytes.substr(kTargetStart, newline - kTargetStart)),
      .pin = std::string(bytes.substr(newline + 1)),
      .use_cache = bytes[sizeof(Digest)] == '1'};
  std::copy_n(bytes.begin(), sizeof(Digest), summary.graph.begin());
  return summary;
}

}  // namespace kiln
