kiln_library(pipeline PUBLIC kiln::cache PRIVATE kiln::proto)
