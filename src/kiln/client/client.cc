#include "kiln/client/client.h"

#include <spdlog/sinks/stdout_sinks.h>

#include <spdlog/logger.h>
#include <atomic>
#include <mutex>
#include <numeric>
#include <set>

#include "kiln/client/recording.h"
#include "kiln/client/source.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

// After a fallback the service is left alone for this long, or each graph would wait for it anew.
constexpr Duration kFallbackPeriod(30'000);

void LogWarning(const std::string& message) {
  spdlog::logger("kiln", std::make_shared<spdlog::sinks::stderr_sink_mt>())
      .log(spdlog::level::warn, spdlog::string_view_t(message));
}

TensorNames NamesOf(const Program& program) {
  const ProgramSignature signature = SignatureOf(program);
  TensorNames names;
  for (const auto& input : signature.inputs) names.inputs.push_back(input.name);
  for (const auto& output : signature.outputs) names.outputs.push_back(output.name);
  return names;
}

}  // namespace

class Client::Impl {
 public:
  explicit Impl(ClientOptions options) : options_(std::move(options)) {
    if (!options_.on_warning) options_.on_warning = LogWarning;
    if (!options_.server.empty()) remote_ = MakeRemoteSource(options_);
  }

  // The service if there is one, whatever its state.
  Source& preferred() { return remote_ ? *remote_ : local(); }
  uint64_t fallback_count() const { return fallback_count_; }

  Compiled Compile(const Program& program, const Target& target, const CompileOptions& options) {
    RecordIfAsked(program, target);
    if (!remote_) return local().Compile(program, target, options);
    std::optional<Error> outage = RecentOutage();
    if (!outage) {
      try {
        return remote_->Compile(program, target, options);
      } catch (const Error& error) {
        if (!MayFallBack(error)) throw;
        outage = error;
      }
    }
    try {
      Compiled compiled = local().Compile(program, target, options);
      NoteFallback(*outage);
      return compiled;
    } catch (const Error& error) {
      throw ErrorOfBoth(*outage, error);
    }
  }

  void CompileBatch(std::span<const Program> programs, const Target& target,
                    const OnResult& on_result, const CompileOptions& options) {
    for (const Program& program : programs) RecordIfAsked(program, target);
    std::vector<size_t> left(programs.size());
    std::iota(left.begin(), left.end(), 0);
    if (!remote_) return local().CompileBatch(programs, left, target, options, on_result);

    std::optional<Error> outage = RecentOutage();
    const auto from_service = [&](size_t index, CompileOutcome outcome) {
      const Error* error = std::get_if<Error>(&outcome);
      if (error == nullptr || !MayFallBack(*error)) return on_result(index, std::move(outcome));
      outage = *error;
      left.push_back(index);
    };
    const auto from_fallback = [&](size_t index, CompileOutcome outcome) {
      if (const Error* error = std::get_if<Error>(&outcome)) {
        return on_result(index, ErrorOfBoth(*outage, *error));
      }
      NoteFallback(*outage);
      on_result(index, std::move(outcome));
    };
    if (!outage) {
      remote_->CompileBatch(programs, std::exchange(left, {}), target, options, from_service);
    }
    if (!left.empty()) local().CompileBatch(programs, left, target, options, from_fallback);
  }

 private:
  Source& local() {
    const std::scoped_lock lock(mutex_);
    if (!local_) {
      local_ = MakeLocalSource(options_, std::bind_front(&Impl::WarnOnce, this));
    }
    return *local_;
  }

  bool MayFallBack(const Error& error) const { return !options_.no_fallback && IsTransient(error); }

  std::optional<Error> RecentOutage() {
    const std::scoped_lock lock(mutex_);
    if (Clock::now() > outage_ends_) outage_.reset();
    return outage_;
  }

  void NoteFallback(const Error& outage) {
    ++fallback_count_;
    WarnOnce("fallback", Format("compiling locally, because {}", outage.what()));
    const std::scoped_lock lock(mutex_);
    if (outage_) return;
    outage_ = outage;
    outage_ends_ = Clock::now() + kFallbackPeriod;
  }

  // If there is no local compiler to speak of, the service is the only hope for the next graph.
  Error ErrorOfBoth(const Error& outage, const Error& local) {
    if (!IsTransient(local)) return local;
    const std::scoped_lock lock(mutex_);
    outage_.reset();
    return {outage.code(), Format("{}; and locally: {}", outage.what(), local.what())};
  }

  void RecordIfAsked(const Program& program, const Target& target) {
    try {
      if (!options_.record.empty()) Record(options_.record, program, target);
    } catch (const Error& error) {
      WarnOnce("record", Format("graphs are not being recorded (--record): {}", error.what()));
    }
  }

  void WarnOnce(const std::string& topic, const std::string& message) {
    std::unique_lock lock(mutex_);
    if (!warned_.insert(topic).second) return;
    lock.unlock();
    options_.on_warning(message);
  }

  ClientOptions options_;
  std::atomic<uint64_t> fallback_count_ = 0;
  std::mutex mutex_;
  std::set<std::string> warned_;
  std::optional<Error> outage_;
  Clock::time_point outage_ends_;
  std::unique_ptr<Source> remote_;
  std::unique_ptr<Source> local_;  // Last, since its threads warn until it is destroyed.
};

Client::Client(ClientOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

Client::~Client() = default;

std::shared_ptr<Kernel> Client::Compile(const Program& program, const Target& target,
                                        const CompileOptions& options) {
  const Compiled compiled = CompileArtifact(program, target, options);
  return std::make_shared<Kernel>(*compiled.artifact, NamesOf(program));
}

Compiled Client::CompileArtifact(const Program& program, const Target& target,
                                 const CompileOptions& options) {
  return impl_->Compile(program, target, options);
}

void Client::CompileBatch(std::span<const Program> programs, const Target& target,
                          const OnResult& on_result, const CompileOptions& options) {
  impl_->CompileBatch(programs, target, on_result, options);
}

std::string Client::Explain(const Program& program, const Target& target,
                            const ExplainRequest& request) {
  v1::ExplainRequest message;
  ToProto(program, message.mutable_program());
  if (request.other != nullptr) ToProto(*request.other, message.mutable_other());
  message.set_target(target.ToString());
  message.set_ir(request.ir);
  message.set_code(request.code);
  message.set_picture(request.picture);
  return impl_->preferred().Explain(message.SerializeAsString(), target);
}

void Client::Prestart(const Target& target) { impl_->preferred().Prestart(target); }

void Client::CheckHealth() { impl_->preferred().CheckHealth(); }

uint64_t Client::fallback_count() const { return impl_->fallback_count(); }

}  // namespace kiln
