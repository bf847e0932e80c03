#pragma once

#include <set>
#include <string>
#include <vector>

#include "kiln/cli/flags.h"
#include "kiln/server/server.h"

namespace kiln::cli {

// Names of KILN_ variables: those that are set, those that a command reads, and the SDKs'.
std::set<std::string> VariablesInEnvironment();
std::set<std::string> VariablesOf(const Flags& flags);
std::set<std::string> VariablesOfClients();

// One that is a few typos away, or the same with a word more or less, as KILN_TOKEN and
// KILN_VALKEY_URL are. Empty if there is none.
std::string NearestVariable(const std::string& name, const std::set<std::string>& known);

// The KILN_ variables that are set but are not the server's, each with the one that it resembles.
// Those that clients read are left out, since a job often starts its own server.
std::vector<server::ServerOptions::UnknownVariable> FindUnknownVariables(const Flags& servers);

}  // namespace kiln::cli
