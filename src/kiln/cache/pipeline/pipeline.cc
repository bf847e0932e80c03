#include "kiln/cache/pipeline/pipeline.h"

#include <future>

#include "kiln/cache/disk_store.h"
#include "kiln/cache/failure.h"
#include "kiln/cache/pin.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/graph.pb.h"

namespace kiln {
namespace {

std::vector<std::shared_ptr<ArtifactStore>> StoresOf(const Pipeline::Options& options) {
  std::vector<std::shared_ptr<ArtifactStore>> stores;
  if (options.stores.disk_cache.bytes > 0) {
    stores.push_back(std::make_shared<DiskStore>(options.stores));
  }
  if (options.shared_store) stores.push_back(options.shared_store);
  return stores;
}

}  // namespace

Pipeline::Pipeline(const Options& options, CacheObserver& observer)
    : identify_(options.fingerprint),
      pool_(options.workers, observer, options.quotas),
      cache_(options.stores, StoresOf(options), pool_, observer) {}

std::string Pipeline::Fingerprint(const Target& target, const std::string& pin) {
  Identity& identity = identities_[static_cast<size_t>(target.kind)];
  const std::scoped_lock lock(identity.mutex);
  std::string& fingerprint = identity.fingerprint;
  if (fingerprint.empty()) {
    fingerprint = identify_ ? identify_(target)
                            : AskAndWait({worker_protocol::kIdentify, target}).fingerprint;
  }
  if (!Matches(fingerprint, pin)) {
    Fail(ErrorCode::kIncompatible, "the request pins the compiler {}, but this one is {}",
         Quote(pin), fingerprint);
  }
  return fingerprint;
}

CompileJob Pipeline::Prepare(const Program& program, const Target& target, const std::string& pin) {
  std::string fingerprint = Fingerprint(target, pin);
  const auto canonical = std::make_shared<const Program>(Canonicalize(program));
  const auto payload = [canonical] {
    v1::Program message;
    ToProto(*canonical, &message);
    return message.SerializeAsString();
  };
  return {.parts = {HashCanonical(*canonical), target, std::move(fingerprint)}, .payload = payload};
}

void Pipeline::Ask(Caller caller, WorkerRequest request, std::function<void(Answer)> done) {
  const size_t bytes = request.payload.size();
  auto run = [request = std::move(request), done](Worker& worker) -> std::function<void()> {
    Answer answer;
    try {
      answer = worker.Call(request);
    } catch (const std::exception& error) {
      answer = AsError(error);
    }
    return [done, answer = std::move(answer)] { done(answer); };
  };
  pool_.Submit({std::move(caller), std::move(run), std::move(done), bytes});
}

WorkerReply Pipeline::AskAndWait(WorkerRequest request) {
  const auto promise = std::make_shared<std::promise<Answer>>();
  Ask({}, std::move(request), [promise](Answer answer) { promise->set_value(std::move(answer)); });
  Answer answer = promise->get_future().get();
  if (const Error* error = std::get_if<Error>(&answer)) throw *error;
  return std::get<WorkerReply>(std::move(answer));
}

}  // namespace kiln
