#include <ostream>

#include "kiln/cli/command.h"
#include "kiln/cli/inputs.h"
#include "kiln/cli/output_files.h"
#include "kiln/graph/gradient.h"

namespace kiln::cli {
namespace {

class GradCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("GRAPH", graph_, "A JSON tensor graph, or a .kgrm region").Required();
    flags.Option("--wrt", "NAME", wrt_, "A float input to differentiate by").Required();
    flags.Option("--output", "FILE.json", output_, "Receives the backward graph").Required();
    inputs_.Declare(flags);
  }

  void Run() override {
    const std::string text = ToJson(Gradient(ReadProgramFile(graph_, inputs_.TypeLookup()), wrt_));
    OutputFiles files({output_}, inputs_.PathsWith({graph_}));
    files.Write(0, [&](std::ostream& stream) { stream << text; });
    files.Commit();
  }

 private:
  std::string graph_;
  std::vector<std::string> wrt_;
  std::string output_;
  InputFiles inputs_;
};

const Register<GradCommand> kGrad("grad", "Write the backward graph of a tensor graph");

}  // namespace
}  // namespace kiln::cli
