// The child process through which the Python package reaches the C++ SDK. It keeps gRPC, Protobuf
// and LLVM out of a process that may hold a framework's own copies of them.
//
// Each branch of the pipe to the parent has a thread, and carries one request at a time. A request
// is a JSON header, then the bytes of each graph that the header lists. Each graph gets one reply:
// a JSON header with its index, then an artifact or a text. An empty request is a ping, and is sent
// back. agent/agent.h and python/kiln/_agent.py are the other end.

#include <iostream>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "kiln/base/process.h"
#include "kiln/cli/command.h"
#include "kiln/cli/example_layout.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/client.h"
#include "kiln/graph/gradient.h"
#include "kiln/runtime/artifact.h"

namespace kiln::cli {
namespace {

using nlohmann::json;

std::vector<Example> ReadExamples(const json& list) {
  std::vector<Example> examples;
  for (const json& example : list) {
    examples.push_back({ParseDType(example.at("dtype").get<std::string>()).value(),
                        example.at("shape"), example.at("strides"),
                        example.value("varying", std::vector<bool>())});
  }
  return examples;
}

Program ReadProgram(const json& graph, std::string_view source) {
  const bool is_region = graph.at("region");
  if (graph.at("examples").is_null()) {
    if (is_region) Invalid("a region takes its types from examples: pass them as inputs=");
    return ParseJson(source);
  }
  const std::vector<Example> examples = ReadExamples(graph.at("examples"));
  if (!is_region) return FitToExamples(ParseJson(source), examples, graph.at("bind"));
  std::vector<TensorType> types;
  types.reserve(examples.size());
  for (const auto& [dtype, shape, strides, varying] : examples) {
    types.push_back({dtype, Shape(shape.begin(), shape.end())});
  }
  return FitToExamples(ParseRegion(source, types), examples, /*bind=*/false);
}

json NamesOf(const std::vector<ProgramSignature::Tensor>& tensors) {
  json names = json::array();
  for (const auto& tensor : tensors) names.push_back(tensor.name);
  return names;
}

// The parent closed the branch, so the rest of the request is for nobody.
struct Abandoned : std::exception {};

// One request, and the replies that it is still owed.
class Exchange {
 public:
  Exchange(Pipe& pipe, const Message& request)
      : pipe_(pipe), header_(json::parse(request.at(0))), answered_(request.size() - 1) {
    for (size_t i = 0; i < answered_.size(); ++i) {
      try {
        programs_.push_back(ReadProgram(header_.at("graphs").at(i), request[i + 1]));
        indices_.push_back(i);
      } catch (const Error& error) {
        Refuse(i, error);
      }
    }
  }

  const json& header() const { return header_; }
  // Those that could be read.
  const std::vector<Program>& programs() const { return programs_; }

  void Answer(size_t program, json header, std::string_view payload) {
    Reply(indices_[program], std::move(header), payload);
  }
  void Answer(size_t program, const Error& error) { Refuse(indices_[program], error); }

  void RefuseTheRest(const Error& error) {
    for (size_t i = 0; i < answered_.size(); ++i) {
      if (!answered_[i]) Refuse(i, error);
    }
  }

 private:
  void Refuse(size_t index, const Error& error) {
    Reply(index, {{"error", static_cast<int>(error.code())}, {"message", error.what()}}, "");
  }

  void Reply(size_t index, json header, std::string_view payload) {
    answered_[index] = true;
    header["index"] = index;
    const std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
    if (!pipe_.Send({text, payload})) throw Abandoned();
  }

  Pipe& pipe_;
  json header_;
  std::vector<bool> answered_;
  std::vector<Program> programs_;
  std::vector<size_t> indices_;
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
      while (const std::optional<Message> request = pipe.Receive()) {
        if (request->empty()) {
          std::ignore = pipe.Send(std::span<const std::string_view>());
          continue;
        }
        Exchange exchange(pipe, *request);
        try {
          Serve(exchange);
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

  void Serve(Exchange& exchange) {
    const json& header = exchange.header();
    if (const uint32_t abi = header.at("abi"); abi != kArtifactAbi) {
      Fail(ErrorCode::kIncompatible,
           "the Python package reads ABI {}, but the kiln program writes {}: check KILN_PROGRAM",
           abi, kArtifactAbi);
    }
    const std::string verb = header.at("verb");
    if (verb == "compile") return Compile(exchange);
    for (size_t i = 0; i < exchange.programs().size(); ++i) {
      exchange.Answer(i, json::object(), TextFor(verb, header, exchange.programs()[i]));
    }
  }

  std::string TextFor(const std::string& verb, const json& header, const Program& program) {
    if (verb == "hash") return ToHex(Hash(program));
    if (verb == "grad")
      return ToJson(Gradient(program, header.at("wrt").get<std::vector<std::string>>()));
    KILN_CHECK(verb == "explain");
    return ClientFor(header).Explain(program, TargetOf(header),
                                     {.ir = header.at("ir"),
                                      .code = header.at("code"),
                                      .picture = header.at("picture"),
                                      .passes = header.at("passes")});
  }

  void Compile(Exchange& exchange) {
    const json& header = exchange.header();
    Client& client = ClientFor(header);
    const auto on_result = [&](size_t i, const CompileOutcome& outcome) {
      if (const auto* error = std::get_if<Error>(&outcome)) return exchange.Answer(i, *error);
      const auto& compiled = std::get<Compiled>(outcome);
      const ProgramSignature signature = SignatureOf(exchange.programs()[i]);
      json reply{{"key", compiled.key},
                 {"fingerprint", compiled.fingerprint},
                 {"origin", NameOf(compiled.origin)},
                 {"inputs", NamesOf(signature.inputs)},
                 {"outputs", NamesOf(signature.outputs)},
                 {"fallbacks", client.fallback_count()}};
      if (std::string build = client.build(); !build.empty()) {
        reply["builds"][ServerOf(header)] = std::move(build);
      }
      exchange.Answer(i, std::move(reply), *compiled.artifact);
    };
    client.CompileBatch(exchange.programs(), TargetOf(header), on_result,
                        {.cache = header.at("cache")});
  }

  static Target TargetOf(const json& header) {
    return Target::Parse(header.at("target").get<std::string>());
  }

  std::string ServerOf(const json& header) const {
    const json& server = header.at("server");
    return server.is_null() ? default_server_ : server.get<std::string>();
  }

  Client& ClientFor(const json& header) {
    const std::string server = ServerOf(header);
    const std::scoped_lock lock(mutex_);
    if (const auto found = clients_.find(server); found != clients_.end()) return found->second;
    ClientOptions options = OwnClientOptions();
    options.server = server;
    options.build = header.value("builds", json::object()).value(server, "");
    return clients_.try_emplace(server, options).first->second;
  }

  const std::string default_server_ = Setting("KILN_SERVER");
  std::mutex mutex_;
  std::map<std::string, Client> clients_;  // By server.
};

const Register<AgentCommand> kAgent("agent", "");

}  // namespace
}  // namespace kiln::cli
