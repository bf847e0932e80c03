find_package(CLI11 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(kiln ${sources})
target_link_libraries(kiln PRIVATE CLI11::CLI11 OpenSSL::Crypto)
foreach(library IN ITEMS base agent runtime graph proto codegen jit worker server client)
  target_link_libraries(kiln PRIVATE $<TARGET_NAME_IF_EXISTS:kiln_${library}>)
endforeach()

# Optimising CLI11 triples this file's build time, to parse a dozen arguments.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
set_source_files_properties(main.cc doctor/doctor.cc PROPERTIES
  COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")
