#include "kiln/cli/command.h"
#include "kiln/worker/loop.h"

namespace kiln::cli {
namespace {

class WorkerCommand : public Command {
 public:
  void Declare(Flags& /*flags*/) override {}
  void Run() override { ServeCompiles(); }
};

const Register<WorkerCommand> kWorker("worker", "");

}  // namespace
}  // namespace kiln::cli
