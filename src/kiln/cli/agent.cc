// The child process through which the C API and the Python package reach the C++ SDK. It keeps
// gRPC, Protobuf and LLVM out of a process that may hold a framework's own copies of them.
//
// Each branch of the pipe to the parent has a thread, and carries one request at a time.
// agent/protocol.h has the messages.

#include <iostream>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "kiln/agent/protocol.h"
#include "kiln/base/process.h"
#include "kiln/cli/command.h"
#include "kiln/cli/example_layout.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/client.h"
#include "kiln/client/recording.h"
#include "kiln/client/traces.h"
#include "kiln/graph/gradient.h"
#include "kiln/runtime/artifact.h"

namespace kiln::cli {
namespace {

using agent::GraphFormat;
using agent::Request;
using agent::Verb;

Program ReadProgram(const agent::Job& job) {
  const auto& [bytes, format, examples, bind] = job;
  if (format != GraphFormat::kRegion) {
    Program program = format == GraphFormat::kJson ? ParseJson(bytes) : ParseProtobuf(bytes);
    return examples ? FitToExamples(program, *examples, bind) : std::move(program);
  }
  if (!examples) Invalid("a region takes its types from examples: pass them as its inputs");
  std::vector<TensorType> types;
  types.reserve(examples->size());
  for (const auto& [dtype, shape, strides, varying] : *examples) {
    types.push_back({dtype, Shape(shape.begin(), shape.end())});
  }
  return FitToExamples(ParseRegion(bytes, types), *examples, /*bind=*/false);
}

std::vector<std::string> NamesOf(const std::vector<ProgramSignature::Tensor>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& tensor : tensors) names.push_back(tensor.name);
  return names;
}

// The parent closed the branch, so the rest of the request is for nobody.
struct Abandoned : std::exception {};

// The programs of one request, and the replies that it is still owed.
class Exchange {
 public:
  Exchange(Pipe& pipe, size_t job_count) : pipe_(pipe), answered_(job_count) {}

  void Read(std::span<const agent::Job> jobs) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      try {
        programs_.push_back(ReadProgram(jobs[i]));
        jobs_.push_back(i);
      } catch (const Error& error) {
        Send({i, error});
      }
    }
  }

  // Those that could be read.
  const std::vector<Program>& programs() const { return programs_; }

  void Answer(size_t program, std::variant<agent::Answer, Error> outcome) {
    Send({jobs_[program], std::move(outcome)});
  }

  // For a request that has one job, and no program.
  void Answer(agent::Answer answer) { Send({0, std::move(answer)}); }

  // The parent sends nothing while it waits.
  void CheckIsWanted() const {
    if (pipe_.WaitReadable({})) throw Abandoned();
  }

  void RefuseTheRest(const Error& error) {
    for (size_t i = 0; i < answered_.size(); ++i) {
      if (!answered_[i]) Send({i, error});
    }
  }

 private:
  void Send(agent::Reply reply) {
    answered_[reply.job] = true;
    const Message message = Encode(std::move(reply));
    if (!pipe_.Send({message[0], message[1]})) throw Abandoned();
  }

  Pipe& pipe_;
  std::vector<bool> answered_;
  std::vector<Program> programs_;
  std::vector<size_t> jobs_;  // By program.
};

class AgentCommand : public Command {
 public:
  void Declare(Flags& /*flags*/) override {}

  void Run() override {
    // Other threads may still use this object, so the process ends without destroying it.
    try {
      const Pipe trunk = Pipe::ToParent();
      while (std::optional<Pipe> branch = trunk.AcceptBranch()) {
        std::thread(&AgentCommand::ServeBranch, this, std::move(*branch)).detach();
      }
    } catch (const std::system_error& error) {
      std::cerr << Format("kiln: the agent cannot start a thread: {}\n", error.what());
      _exit(1);
    }
    _exit(0);
  }

 private:
  void ServeBranch(Pipe pipe) {
    try {
      while (const std::optional<Message> message = pipe.Receive()) {
        if (message->empty()) {
          std::ignore = pipe.Send(std::span<const std::string_view>());
          continue;
        }
        Exchange exchange(pipe, message->size() - 1);
        try {
          Serve(agent::DecodeRequest(*message), exchange);
        } catch (const Error& error) {
          exchange.RefuseTheRest(error);
        }
      }
    } catch (const Abandoned&) {
      return;
    } catch (const std::exception& error) {
      std::cerr << Format("kiln: {}\n", error.what());  // The parent sees the branch close.
    }
  }

  void Serve(const Request& request, Exchange& exchange) {
    if (request.artifact_abi != kArtifactAbi) {
      Fail(ErrorCode::kIncompatible,
           "the caller reads ABI {}, but the kiln program writes {}: check KILN_PROGRAM",
           request.artifact_abi, kArtifactAbi);
    }
    if (request.verb == Verb::kClaimTrace) return ClaimTrace(request, exchange);
    if (request.verb == Verb::kPutTrace || request.verb == Verb::kEndClaim) {
      return EndClaim(request, exchange);
    }
    exchange.Read(request.jobs);
    if (request.verb == Verb::kCompile) return Compile(request, exchange);
    for (size_t i = 0; i < exchange.programs().size(); ++i) {
      exchange.Answer(i, agent::Answer{.payload = TextFor(request, exchange.programs()[i])});
    }
  }

  std::string TextFor(const Request& request, const Program& program) {
    if (request.verb == Verb::kHash) return ToHex(Hash(program));
    if (request.verb == Verb::kGrad) return ToJson(Gradient(program, request.wrt));
    return ClientFor(request).Explain(program, Target::Parse(request.target),
                                      {.ir = request.ir,
                                       .code = request.code,
                                       .picture = request.picture,
                                       .passes = request.passes});
  }

  void Compile(const Request& request, Exchange& exchange) {
    Client& client = ClientFor(request);
    const auto on_result = [&](size_t i, const CompileOutcome& outcome) {
      if (const auto* error = std::get_if<Error>(&outcome)) return exchange.Answer(i, *error);
      const auto& compiled = std::get<Compiled>(outcome);
      const ProgramSignature signature = SignatureOf(exchange.programs()[i]);
      agent::Answer answer{.payload = *compiled.artifact,
                           .key = compiled.key,
                           .origin = std::string(NameOf(compiled.origin)),
                           .fingerprint = compiled.fingerprint,
                           .fallbacks = client.fallback_count(),
                           .inputs = NamesOf(signature.inputs),
                           .outputs = NamesOf(signature.outputs)};
      if (std::string build = client.build(); !build.empty()) {
        answer.builds[ServerOf(request)] = std::move(build);
      }
      exchange.Answer(i, std::move(answer));
    };
    client.CompileBatch(exchange.programs(), Target::Parse(request.target), on_result,
                        {.cache = request.cache});
  }

  void ClaimTrace(const Request& request, Exchange& exchange) {
    client::TraceClaim claim = ClientFor(request).traces().Claim(ParseKey(request.trace_key),
                                                                 [&] { exchange.CheckIsWanted(); });
    const agent::Answer answer{.payload = claim.trace ? claim.trace->artifact : "",
                               .origin = std::string(claim.trace ? NameOf(claim.origin) : ""),
                               .trouble = claim.trouble,
                               .leased = claim.lease != nullptr};
    if (claim.lease) {
      const std::scoped_lock lock(mutex_);
      leases_.emplace(request.claim, std::move(claim.lease));
    }
    try {
      exchange.Answer(answer);
    } catch (const Abandoned&) {
      TakeLease(request);
      throw;
    }
  }

  void EndClaim(const Request& request, Exchange& exchange) {
    agent::Answer answer;
    {
      const auto lease = TakeLease(request);
      if (request.verb == Verb::kPutTrace) {
        answer.trouble =
            ClientFor(request).traces().Put(ParseKey(request.trace_key), request.jobs.at(0).bytes);
      }
    }
    exchange.Answer(std::move(answer));
  }

  // Null if there is none, as when an earlier agent had it.
  std::unique_ptr<client::TraceLease> TakeLease(const Request& request) {
    const std::scoped_lock lock(mutex_);
    auto found = leases_.extract(request.claim);
    return found ? std::move(found.mapped()) : nullptr;
  }

  std::string ServerOf(const Request& request) const {
    return request.server.value_or(default_server_);
  }

  Client& ClientFor(const Request& request) {
    const std::string server = ServerOf(request);
    const std::scoped_lock lock(mutex_);
    if (const auto found = clients_.find(server); found != clients_.end()) return found->second;
    ClientOptions options = OwnClientOptions();
    options.server = server;
    if (request.builds.contains(server)) options.build = request.builds.at(server);
    return clients_.try_emplace(server, options).first->second;
  }

  const std::string default_server_ = Setting("KILN_SERVER");
  std::mutex mutex_;
  std::map<std::string, Client> clients_;                              // By server.
  std::map<std::string, std::unique_ptr<client::TraceLease>> leases_;  // By claim.
};

const Register<AgentCommand> kAgent("agent", "");

}  // namespace
}  // namespace kiln::cli
