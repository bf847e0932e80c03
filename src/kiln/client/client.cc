#include "kiln/client/client.h"

#include <spdlog/sinks/stdout_sinks.h>

#include <spdlog/logger.h>
#include <mutex>
#include <set>

#include "kiln/cache/pin.h"
#include "kiln/client/bundle.h"
#include "kiln/client/recording.h"
#include "kiln/client/source.h"
#include "kiln/client/traces.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln {
namespace {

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
    if (!options_.bundle.empty()) bundle_.emplace(options_.bundle);
    const Warn warn = std::bind_front(&Impl::WarnOnce, this);
    if (options_.server.empty()) {
      source_ = MakeLocalSource(options_, warn);
    } else {
      source_ = MakeServiceSource(options_, warn);
    }
  }

  Source& source() { return *source_; }

  client::Traces& traces() {
    const std::scoped_lock lock(mutex_);
    if (!traces_) traces_.emplace(options_, source_->replicas());
    return *traces_;
  }

  void CompileBatch(std::span<const Program> programs, const Target& target,
                    const OnResult& on_result, const CompileOptions& options) {
    std::vector<size_t> left;
    for (size_t index = 0; index < programs.size(); ++index) {
      RecordIfAsked(programs[index], target);
      if (auto bundled = options.cache ? FindInBundle(programs[index], target) : std::nullopt) {
        on_result(index, std::move(*bundled));
      } else {
        left.push_back(index);
      }
    }
    if (!left.empty()) source_->CompileBatch(programs, std::move(left), target, options, on_result);
  }

 private:
  std::optional<CompileOutcome> FindInBundle(const Program& program, const Target& target) {
    if (!bundle_) return std::nullopt;
    try {
      std::optional<Compiled> found = bundle_->Find(Hash(program), target);
      if (found && Matches(found->fingerprint, options_.fingerprint)) return std::move(*found);
    } catch (const Error& error) {
      return error;
    }
    WarnOnce("bundle", Format("the bundle {} lacks a kernel for {}, which must be compiled",
                              Quote(options_.bundle), target.ToString()));
    return std::nullopt;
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
  std::optional<Bundle> bundle_;
  std::mutex mutex_;
  std::set<std::string> warned_;
  std::unique_ptr<Source> source_;  // After those, since its threads warn until it is destroyed.
  std::optional<client::Traces> traces_;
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
  CompileOutcome outcome;
  const auto keep = [&](size_t /*index*/, CompileOutcome result) { outcome = std::move(result); };
  impl_->CompileBatch({&program, 1}, target, keep, options);
  if (const Error* error = std::get_if<Error>(&outcome)) throw *error;
  return std::get<Compiled>(std::move(outcome));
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
  message.set_passes(request.passes);
  message.set_picture(request.picture);
  return impl_->source().Explain(message.SerializeAsString(), target);
}

void Client::Prestart(const Target& target) { impl_->source().Prestart(target); }

void Client::CheckHealth() { impl_->source().CheckHealth(); }

uint64_t Client::fallback_count() const { return impl_->source().fallback_count(); }

std::string Client::build() const { return impl_->source().build(); }

client::Traces& Client::traces() { return impl_->traces(); }

}  // namespace kiln
