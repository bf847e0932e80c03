find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

# What the server and the client share: the generated service, statuses, addresses and credentials.
kiln_library(rpc PUBLIC kiln::proto gRPC::grpc++ PRIVATE OpenSSL::SSL)
protobuf_generate(TARGET kiln_rpc LANGUAGE grpc
  PROTOS ${PROJECT_SOURCE_DIR}/proto/kiln/v1/compiler.proto
  IMPORT_DIRS ${PROJECT_SOURCE_DIR}/proto
  PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
