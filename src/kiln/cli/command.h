#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kiln/cli/flags.h"

namespace kiln::cli {

// A command of the `kiln` program. Each has a file of its own, which ends with a Register.
class Command {
 public:
  virtual ~Command() = default;
  // Binds flags to the command's members.
  virtual void Declare(Flags& flags) = 0;
  // Writes results to stdout. An Error becomes one line on stderr, and the exit status.
  virtual void Run() = 0;
};

struct CommandEntry {
  std::string name;
  std::string summary;  // Empty hides the command from --help.
  std::unique_ptr<Command> (*make)();
};

inline std::vector<CommandEntry>& Commands() {
  static std::vector<CommandEntry> commands;
  return commands;
}

// Prints the message once the command has succeeded. A failure prints its own line and no other.
void DeferWarning(const std::string& message);

// At namespace scope: const Register<Hash> kHash("hash", "Print the hash of a graph");
template <typename T>
struct Register {
  Register(const char* name, const char* summary) {
    Commands().push_back(
        {name, summary, []() -> std::unique_ptr<Command> { return std::make_unique<T>(); }});
  }
};

}  // namespace kiln::cli
