find_package(absl CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(prometheus-cpp CONFIG REQUIRED)

kiln_library(server
  PUBLIC kiln::pipeline kiln::worker
  PRIVATE kiln::rpc gRPC::grpc++_reflection absl::log_globals absl::log_initialize
          absl::log_sink_registry nlohmann_json::nlohmann_json OpenSSL::Crypto prometheus-cpp::pull)
