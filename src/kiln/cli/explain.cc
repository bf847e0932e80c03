#include <iostream>

#include "kiln/cli/command.h"
#include "kiln/cli/inputs.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/client.h"

namespace kiln::cli {
namespace {

class ExplainCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("GRAPH", graph_, "A JSON graph, event kernel, .kgrm region or recording")
        .Required();
    flags.Positional("OTHER", other_, "A second one: say why their keys differ");
    flags.Switch("--passes", request_.passes,
                 "Show the program after each of the compiler's passes");
    flags.Switch("--ir", request_.ir, "Show each kernel's instructions");
    flags.Switch("--code", request_.code, "Show each kernel's LLVM IR or CUDA C++");
    flags.Switch("--picture", request_.picture, "Print a Graphviz picture, coloured by kernel");
    DeclareTarget(flags, target_);
    inputs_.Declare(flags);
    DeclareClient(flags, options_);
  }

  void Run() override {
    const bool shows_kernels = request_.passes || request_.ir || request_.code;
    if (int{shows_kernels} + int{request_.picture} + int{!other_.empty()} > 1) {
      Invalid("choose one of a second graph, --picture, and --passes, --ir or --code");
    }
    const Recording item = inputs_.ReadGraphOrRecording(graph_);
    const Target target = target_.empty() ? item.target : ResolveTarget(target_);
    std::optional<Program> other;
    if (!other_.empty())
      request_.other = &other.emplace(inputs_.ReadGraphOrRecording(other_).program);
    std::cout << Client(options_).Explain(item.program, target, request_);
  }

 private:
  std::string graph_;
  std::string other_;
  std::string target_;
  ExplainRequest request_;
  InputFiles inputs_;
  ClientOptions options_;
};

const Register<ExplainCommand> kExplain("explain",
                                        "Show a graph's canonical form, key and kernels");

}  // namespace
}  // namespace kiln::cli
