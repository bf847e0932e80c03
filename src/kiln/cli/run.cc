#include <filesystem>

#include "kiln/cli/command.h"
#include "kiln/cli/inputs.h"
#include "kiln/cli/output_files.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/client.h"
#include "kiln/runtime/npy.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

class RunCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("GRAPH", graph_, "A JSON graph or event kernel, or a .kgrm region").Required();
    inputs_.Declare(flags);
    flags.Option("--scalar", "VALUE", scalars_, "A launch scalar, once for each slot, in order");
    flags.Option("--output-dir", "DIR", output_dir_, "Receives OUTPUT.npy for each output")
        .Required();
    DeclareTarget(flags, target_);
    DeclareClient(flags, client_);
  }

  void Run() override {
    const Program program = ReadProgramFile(graph_, inputs_.TypeLookup());
    const ProgramSignature signature = SignatureOf(program);
    const std::vector<Number> scalars = ParseScalars(signature.scalar_count);
    const std::vector<Array> inputs = inputs_.Read(signature);
    std::vector<fs::path> paths;
    paths.reserve(signature.outputs.size());
    for (const auto& output : signature.outputs) {
      paths.push_back(fs::path(output_dir_) / (output.name + ".npy"));
    }
    OutputFiles files(std::move(paths), inputs_.PathsWith({graph_}));
    const auto kernel = Client(client_).Compile(program, ResolveTarget(target_));
    const std::vector<Array> outputs = RunOnArrays(*kernel, inputs, scalars);

    std::error_code error;
    fs::create_directories(output_dir_, error);
    if (error) Invalid("--output-dir {}: {}", output_dir_, error.message());
    for (size_t i = 0; i < outputs.size(); ++i) {
      files.Write(i, [&](std::ostream& stream) { WriteNpy(stream, outputs[i]); });
    }
    files.Commit();
  }

 private:
  std::vector<Number> ParseScalars(size_t wanted) const {
    if (scalars_.size() != wanted) {
      Invalid("the graph takes {} --scalar, but got {}; give the option once for each, in order",
              wanted, scalars_.size());
    }
    std::vector<Number> numbers;
    for (const std::string& text : scalars_) {
      const std::optional<Number> number = ParseNumber(text);
      if (!number) Invalid("--scalar {} is not a decimal number, inf, -inf or nan", Quote(text));
      numbers.push_back(*number);
    }
    return numbers;
  }

  std::string graph_;
  InputFiles inputs_;
  std::vector<std::string> scalars_;
  std::string output_dir_;
  std::string target_ = "host";
  ClientOptions client_ = OwnClientOptions();
};

const Register<RunCommand> kRun("run", "Compile a graph and run it on .npy files");

}  // namespace
}  // namespace kiln::cli
