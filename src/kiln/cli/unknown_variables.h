#pragma once

#include <string>
#include <vector>

#include "kiln/cli/flags.h"
#include "kiln/server/server.h"

namespace kiln::cli {

// The KILN_ variables that are set but are not the server's, each with the one that it resembles.
// Those that clients read are left out, since a job often starts its own server.
std::vector<server::ServerOptions::UnknownVariable> FindUnknownVariables(const Flags& servers);

}  // namespace kiln::cli
