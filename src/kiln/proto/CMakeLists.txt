find_package(Protobuf CONFIG REQUIRED)

set(proto_root ${PROJECT_SOURCE_DIR}/proto)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB protos CONFIGURE_DEPENDS ${proto_root}/kiln/v1/*.proto)

kiln_library(proto PUBLIC kiln::graph protobuf::libprotobuf)
protobuf_generate(TARGET kiln_proto PROTOS ${protos} IMPORT_DIRS ${proto_root}
  PROTOC_OUT_DIR ${generated})
target_include_directories(kiln_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
