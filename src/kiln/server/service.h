#pragma once

#include <memory>

#include "kiln/rpc/options.h"
#include "kiln/server/front_desk.h"

namespace grpc {
class Service;
}

namespace kiln::server {

// kiln.v1.Compiler: it checks who calls, and passes the bytes on.
std::shared_ptr<grpc::Service> MakeService(FrontDesk& desk, Telemetry& telemetry,
                                           const SecurityOptions& security);

}  // namespace kiln::server
