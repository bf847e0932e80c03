#include <condition_variable>
#include <deque>

#include "kiln/cache/pipeline/pipeline.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/client/source.h"

namespace kiln {
namespace {

// How many of a batch's graphs are under way at once.
constexpr int kWindow = 256;

// Carries results from the cache's threads to the caller's.
class Mailbox {
 public:
  void Put(size_t index, CompileOutcome outcome) {
    const std::scoped_lock lock(mutex_);
    results_.emplace_back(index, std::move(outcome));
    arrived_.notify_one();
  }

  std::pair<size_t, CompileOutcome> Take() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [this] { return !results_.empty(); });
    auto result = std::move(results_.front());
    results_.pop_front();
    return result;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::pair<size_t, CompileOutcome>> results_;
};

CompileOutcome ToCompileOutcome(const Outcome& outcome, const std::string& fingerprint) {
  if (const Error* error = std::get_if<Error>(&outcome)) return *error;
  const auto& [entry, origin] = std::get<Found>(outcome);
  return Compiled{{entry, &entry->artifact}, ToHex(entry->key), origin, fingerprint};
}

class PipelineSource : public LocalSource, private CacheObserver {
 public:
  PipelineSource(const ClientOptions& options, Warn warn)
      : pin_(options.fingerprint),
        warn_(std::move(warn)),
        pipeline_({options.stores, options.workers, nullptr, options.local_fingerprint}, *this) {}

  void CompileBatch(std::span<const Program> programs, std::vector<size_t> indexes,
                    const Target& target, const CompileOptions& options,
                    const Client::OnResult& on_result) override {
    const size_t window = std::clamp(pipeline_.pool().options().queue, 1, kWindow);
    const auto mailbox = std::make_shared<Mailbox>();
    for (size_t started = 0, reported = 0; reported < indexes.size(); ++reported) {
      for (; started < std::min(indexes.size(), reported + window); ++started) {
        Start(programs[indexes[started]], target, options, indexes[started], mailbox);
      }
      auto [index, outcome] = mailbox->Take();
      on_result(index, std::move(outcome));
    }
  }

  std::string Explain(const std::string& request, const Target& target) override {
    return pipeline_.AskAndWait({worker_protocol::kExplain, target, request}).payload;
  }

  void Prestart(const Target& target) override { pipeline_.pool().Prestart(1, target); }

  void CheckHealth() override { pipeline_.AskAndWait({worker_protocol::kWarmUp, Target::Host()}); }

  std::string Fingerprint(const Target& target) override {
    return pipeline_.Fingerprint(target, pin_);
  }

 private:
  void Start(const Program& program, const Target& target, const CompileOptions& options,
             size_t index, const std::shared_ptr<Mailbox>& mailbox) {
    CompileJob job;
    try {
      job = pipeline_.Prepare(program, target, pin_);
    } catch (const Error& error) {
      mailbox->Put(index, error);
      return;
    }
    job.use_cache = options.cache;
    auto done = [mailbox, index, fingerprint = job.parts.fingerprint](const Outcome& outcome) {
      mailbox->Put(index, ToCompileOutcome(outcome, fingerprint));
    };
    pipeline_.cache().GetHere(std::move(job), std::move(done));
  }

  void OnStoreError(Origin /*store*/, const std::string& message) override {
    warn_("disk", Format("the disk cache (--cache-dir) failed: {}", message));
  }

  const std::string pin_;
  const Warn warn_;
  Pipeline pipeline_;
};

}  // namespace

std::unique_ptr<LocalSource> MakeLocalSource(const ClientOptions& options, Warn warn) {
  return std::make_unique<PipelineSource>(options, std::move(warn));
}

}  // namespace kiln
