#pragma once

#include <string>

#include "kiln/cli/flags.h"
#include "kiln/client/options.h"

// Groups of flags that several commands take.
namespace kiln::cli {

// Pass the text to ResolveTarget.
void DeclareTarget(Flags& flags, std::string& target);

// Options that use this very program as the local compiler, and otherwise are an SDK's defaults.
ClientOptions OwnClientOptions();

// --server and all that goes with it, and the groups below. `options` starts as OwnClientOptions(),
// with no fallback and no kept kernels: a command that names a server always asks it.
void DeclareClient(Flags& flags, ClientOptions& options);

// Only what reaching a server takes.
void DeclareServer(Flags& flags, ClientOptions& options);
void DeclareSecurity(Flags& flags, SecurityOptions& options);
void DeclareStores(Flags& flags, StoreOptions& options);
void DeclareWorkers(Flags& flags, WorkerOptions& options);

}  // namespace kiln::cli
