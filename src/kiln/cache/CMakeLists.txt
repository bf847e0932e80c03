find_package(hiredis CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)

# The concurrent core links neither gRPC nor Protobuf, so that TSan can test it.
kiln_library(cache
  PUBLIC kiln::graph
  PRIVATE hiredis::hiredis OpenSSL::SSL Threads::Threads
  EXCLUDE "/cache/pipeline/")

add_subdirectory(pipeline)
