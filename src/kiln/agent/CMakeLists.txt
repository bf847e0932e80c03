find_package(nlohmann_json 3.11 CONFIG REQUIRED)

# The parent's end of `kiln agent`. It links no gRPC, Protobuf or LLVM.
kiln_library(agent PUBLIC kiln::base PRIVATE nlohmann_json::nlohmann_json)
