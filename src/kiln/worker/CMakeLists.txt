kiln_library(worker PRIVATE kiln::jit kiln::cache kiln::rpc)
