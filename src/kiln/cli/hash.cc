#include <cstdio>

#include "kiln/cli/command.h"
#include "kiln/cli/inputs.h"
#include "kiln/graph/program.h"

namespace kiln::cli {
namespace {

class HashCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("GRAPH", graph_, "A JSON graph or event kernel, or a .kgrm region").Required();
    inputs_.Declare(flags);
  }

  void Run() override {
    std::puts(ToHex(Hash(ReadProgramFile(graph_, inputs_.TypeLookup()))).c_str());
  }

 private:
  std::string graph_;
  InputFiles inputs_;
};

const Register<HashCommand> kHash("hash", "Print the hash of a graph's canonical form");

}  // namespace
}  // namespace kiln::cli
