#pragma once

#include <memory>

#include "kiln/server/front_desk.h"
#include "kiln/server/token_file.h"

namespace grpc {
class Service;
}

namespace kiln::server {

// kiln.v1.Compiler: it checks who calls, and passes the bytes on.
std::shared_ptr<grpc::Service> MakeService(FrontDesk& desk, Telemetry& telemetry,
                                           const TokenFile* tokens);

}  // namespace kiln::server
