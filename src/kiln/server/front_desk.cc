#include "kiln/server/front_desk.h"

#include "kiln/base/cpus.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/wire.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::server {
namespace {

constexpr size_t kMaxUndecodedBytes = size_t{256} << 20;
constexpr size_t kBytesToWait = 1024;  // What a request holds beside its own bytes.
// At least this many, so that one huge graph does not hold up the small ones.
constexpr int kMinDecoders = 4;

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

Target TargetOf(const std::string& name) {
  if (name == "host" || name == "cuda") {
    Invalid(
        "the server cannot see the client's machine: name its target in full, such as "
        "host:x86-64-v3 or cuda:sm_90");
  }
  return Target::Parse(name);
}

}  // namespace

void FrontDesk::Served::WriteTo(v1::CompileResponse& response) const {
  response.set_artifact(found.entry->artifact);
  response.set_artifact_sha256(BytesOf(found.entry->digest));
  response.set_key(ToHex(found.entry->key));
  response.set_origin(static_cast<v1::Origin>(found.origin));
  response.set_fingerprint(fingerprint);
}

FrontDesk::FrontDesk(Pipeline& pipeline, Telemetry& telemetry, size_t memo_bytes)
    : pipeline_(pipeline),
      telemetry_(telemetry),
      memos_(memo_bytes),
      decoders_(std::max(kMinDecoders, UsableCpus())) {}

void FrontDesk::Compile(std::string_view request, const std::string& client,
                        const std::function<void(Answer)>& done) {
  const Digest digest = Sha256(request);
  if (std::optional<Memo> memo = memos_.Find(digest)) {
    if (EntryPtr entry = pipeline_.cache().FindInMemory(memo->key)) {
      telemetry_.OnAnswer(Origin::kMemory);
      return done(Served{{std::move(entry), Origin::kMemory}, std::move(memo->fingerprint)});
    }
    if (pipeline_.cache().Join(memo->key, Answerer(std::move(memo->fingerprint), done))) return;
  }

  const auto work = [=, this] {
    CompileJob job = JobOf(request);
    job.client = client;
    const std::string fingerprint = job.parts.fingerprint;
    if (job.use_cache) memos_.Put(digest, {job.parts.ToKey(), fingerprint}, fingerprint.size());
    pipeline_.cache().Get(std::move(job), Answerer(fingerprint, done));
  };
  Decode(request.size(), work, Answerer({}, done));
}

Cache::Done FrontDesk::Answerer(std::string fingerprint, std::function<void(Answer)> done) {
  return
      [this, fingerprint = std::move(fingerprint), done = std::move(done)](const Outcome& outcome) {
        if (const Error* error = std::get_if<Error>(&outcome)) {
          telemetry_.OnFailure(*error);
          return done(*error);
        }
        telemetry_.OnAnswer(std::get<Found>(outcome).origin);
        done(Served{std::get<Found>(outcome), fingerprint});
      };
}

void FrontDesk::Explain(std::string_view request, const std::string& client,
                        const std::function<void(Pipeline::Answer)>& done) {
  const auto work = [=, this] {
    v1::ExplainRequest message;
    rpc::ParseWithinLimits(request, message);
    const Target target = TargetOf(message.target());
    pipeline_.Ask(client, {worker_protocol::kExplain, target, std::string(request)}, done);
  };
  Decode(request.size(), work, done);
}

void FrontDesk::Decode(size_t bytes, std::function<void()> work,
                       std::function<void(const Error&)> refuse) {
  bytes += kBytesToWait;
  const size_t waiting = undecoded_bytes_ += bytes;
  if (waiting > kMaxUndecodedBytes) {
    undecoded_bytes_ -= bytes;
    return refuse(Error(ErrorCode::kBusy, "too many requests wait to be read; try again later"));
  }
  decoders_.Post([this, bytes, work = std::move(work), refuse = std::move(refuse)] {
    try {
      work();
    } catch (const Error& error) {
      refuse(error);
    } catch (const std::exception& error) {
      refuse(Error(ErrorCode::kInternal, error.what()));
    }
    undecoded_bytes_ -= bytes;
  });
}

CompileJob FrontDesk::JobOf(std::string_view request) {
  google::protobuf::Arena arena;
  auto& message = *google::protobuf::Arena::Create<v1::CompileRequest>(&arena);
  rpc::ParseWithinLimits(request, message);
  if (message.artifact_abi() != 0 && message.artifact_abi() != kArtifactAbi) {
    Fail(ErrorCode::kIncompatible, "the client loads artifact ABI {}, but this server makes ABI {}",
         message.artifact_abi(), kArtifactAbi);
  }
  const Target target = TargetOf(message.target());
  CompileJob job = pipeline_.Prepare(ProgramOf(message), target, message.options().fingerprint());
  job.use_cache = !message.options().bypass_cache();
  return job;
}

}  // namespace kiln::server
