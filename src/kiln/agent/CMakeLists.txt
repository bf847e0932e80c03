# The parent's end of `kiln agent`. It links no gRPC, Protobuf or LLVM.
kiln_library(agent PUBLIC kiln::base)
