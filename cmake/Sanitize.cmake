# Without these, Abseil's and gRPC's headers would lay out hash tables and mutexes unlike their
# libraries.
set(KILN_SANITIZER_DEFINITIONS NDEBUG_SANITIZER GRPC_ASAN_SUPPRESSED)

# add_subdirectory, with the sanitizers in KILN_SANITIZE if there are any.
function(kiln_sanitized_subdirectory folder)
  if(KILN_SANITIZE)
    list(TRANSFORM KILN_SANITIZER_DEFINITIONS PREPEND -D OUTPUT_VARIABLE definitions)
    list(JOIN definitions " " definitions)
    set(CMAKE_CXX_FLAGS_RELEASE "-O0 -g1 -U_FORTIFY_SOURCE ${definitions}")
    string(APPEND CMAKE_CXX_FLAGS_RELEASE
      " -fsanitize=${KILN_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all")
  endif()
  add_subdirectory(${folder})
endfunction()
