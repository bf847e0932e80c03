find_package(Threads REQUIRED)

kiln_library(base PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
