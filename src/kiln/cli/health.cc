#include <iostream>

#include "kiln/cli/command.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/client.h"

namespace kiln::cli {
namespace {

constexpr Duration kLongestAnswer(5'000);

class HealthCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    options_ = OwnClientOptions();
    options_.timeout = {};
    options_.connect_timeout = {};
    DeclareServer(flags, options_);
  }

  void Run() override {
    if (options_.server.empty()) Invalid("--server is required; see `kiln health --help`");
    if (options_.timeout == Duration())
      options_.timeout = options_.connect_timeout + kLongestAnswer;
    // A probe inherits the server's own file, and a flaw in that is for the server to judge.
    options_.security.token_file.clear();
    Client(options_).CheckHealth();
    std::cout << "serving\n";
  }

 private:
  ClientOptions options_;
};

const Register<HealthCommand> kHealth("health", "Succeed if a server is ready for requests");

}  // namespace
}  // namespace kiln::cli
