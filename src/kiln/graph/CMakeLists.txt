find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

kiln_library(graph
  PUBLIC kiln::base
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
