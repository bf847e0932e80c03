set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# re2's package sets this too, and the answer is cached. Left to that, only the second configure
# would add -pthread, and the next build would compile those objects again.
set(THREADS_PREFER_PTHREAD_FLAG ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Abseil's headers must match its release-mode library, whatever our build type.
add_compile_definitions(NDEBUG)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  # As on x86-64, so that either kind of server folds constants and chooses schedules alike.
  add_compile_options(-ffp-contract=off -fsigned-char)
  add_link_options(LINKER:-z,max-page-size=65536)  # Grace systems often have such pages.
endif()
