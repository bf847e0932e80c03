#pragma once

#include <memory>

#include "kiln/server/front_desk.h"
#include "kiln/server/gatekeeper.h"
#include "kiln/server/job_builds.h"
#include "kiln/server/trace_desk.h"

namespace grpc {
class Service;
}

namespace kiln::server {

// kiln.v1.Compiler: it checks who calls, and passes the bytes on.
std::shared_ptr<grpc::Service> MakeService(const Gatekeeper& gatekeeper, FrontDesk& desk,
                                           Cache& cache, JobBuilds& jobs, TraceDesk& traces,
                                           Telemetry& telemetry);

}  // namespace kiln::server
