#include <cstdlib>
#include <map>

#include "kiln/cli/command.h"
#include "kiln/cli/doctor/checks.h"
#include "kiln/cli/unknown_variables.h"

namespace kiln::cli::doctor {
namespace {

constexpr std::string_view kTopic = "variables";

void ForEachOtherCommand(const std::function<void(const Flags&)>& visit) {
  for (const CommandEntry& entry : Commands()) {
    if (entry.name == "doctor") continue;
    const std::unique_ptr<Command> command = entry.make();
    Flags flags;
    command->Declare(flags);
    visit(flags);
  }
}

// The SDKs' variables are read too, as the defaults of the commands' options.
void ReadAsCommandsDo(const std::string& name, const std::string& value) {
  ForEachOtherCommand([&](const Flags& flags) {
    for (const Flag& flag : flags.all()) {
      if (!flag.is_positional() && flag.Variable() == name) flag.set(name, value);
    }
  });
  if (name == "KILN_TARGET" && value != "host" && value != "cuda") Target::Parse(value);
}

}  // namespace

std::vector<std::string> DropBadVariables() {
  std::map<std::string, std::string> values;
  for (const std::string& name : VariablesInEnvironment()) {
    if (const auto value = Environment(name)) values.emplace(name, *value);
    unsetenv(name.c_str());
  }
  // They come back one at a time, since reading stops at the first that is bad.
  std::vector<std::string> refusals;
  for (const auto& [name, value] : values) {
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
    try {
      ReadAsCommandsDo(name, value);
    } catch (const Error& error) {
      const std::string message = error.what();
      refusals.push_back(message.starts_with(name) ? message : Format("{}: {}", name, message));
      unsetenv(name.c_str());
    }
  }
  return refusals;
}

void CheckVariables(Checkup& checkup, const std::vector<std::string>& refusals) {
  const std::set<std::string> clients = VariablesOfClients();
  std::set<std::string> known = clients;
  known.insert({"KILN_PYTHON", "KILN_PATIENCE"});
  ForEachOtherCommand([&](const Flags& flags) { known.merge(VariablesOf(flags)); });

  std::vector<std::string> names;
  for (const std::string& name : VariablesInEnvironment()) {
    if (known.contains(name)) {
      names.push_back(name);
    } else if (const std::string nearest = NearestVariable(name, clients); !nearest.empty()) {
      checkup.Problem(kTopic, Format("kiln does not read {}", name),
                      Format("Did you mean {}?", nearest));
    } else {
      // Kubernetes sets some, such as KILN_PORT, for a Service of that name.
      names.push_back(name + " (not kiln's)");
    }
  }
  for (const std::string& refusal : refusals) {
    checkup.Problem(kTopic, refusal, "Correct it or unset it. The checks below go without it.");
  }
  if (!names.empty()) Checkup::Note(kTopic, Join(names));
}

}  // namespace kiln::cli::doctor
