#include <cstdio>

#include "kiln/base/error.h"
#include "kiln/cli/command.h"
#include "kiln/graph/op_listing.h"

namespace kiln::cli {
namespace {

class OpsCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Switch("--json", json_, "Print every field of each descriptor, as JSON");
    flags.Switch("--markdown", markdown_, "Print the op reference");
  }

  void Run() override {
    if (json_ && markdown_) Invalid("give --json or --markdown, not both");
    const auto listing = json_ ? OpsAsJson : markdown_ ? OpsAsMarkdown : OpsAsText;
    std::fputs(listing().c_str(), stdout);
  }

 private:
  bool json_ = false;
  bool markdown_ = false;
};

const Register<OpsCommand> kOps("ops", "List the ops that a graph may use");

}  // namespace
}  // namespace kiln::cli
