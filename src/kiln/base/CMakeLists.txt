kiln_library(base)
