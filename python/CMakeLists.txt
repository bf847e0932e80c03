find_package(Python 3.12 REQUIRED
  COMPONENTS Interpreter Development.Module Development.SABIModule NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS extension/*.cc)
nanobind_add_module(_kiln STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN kiln ${sources})
target_link_libraries(_kiln PRIVATE kiln::agent kiln::graph kiln::runtime nlohmann_json::nlohmann_json)
# It calls none of the graph library's hashes, and so must not need their OpenSSL.
target_link_options(_kiln PRIVATE LINKER:--as-needed)
target_compile_definitions(_kiln PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_include_directories(_kiln SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
# It shares no C++ symbol with the process, whose libstdc++ may be older than ours.
target_link_options(_kiln PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/extension/exports.map)
target_link_options(_kiln PRIVATE LINKER:--wrap=__gxx_personality_v0)  # See thread_exit.cc.

# It must find the OpenMP library of the Python that loads it, which is PyTorch's, and not the one
# that it was built beside. conda-forge's compiler adds a run path to the latter.
find_program(KILN_PATCHELF patchelf REQUIRED)
add_custom_command(TARGET _kiln POST_BUILD COMMAND ${KILN_PATCHELF} --remove-rpath $<TARGET_FILE:_kiln>)

# build/python is an importable package whose files are links to the sources.
set(package ${PROJECT_BINARY_DIR}/python/kiln)
set_target_properties(_kiln PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} SKIP_BUILD_RPATH ON)
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ../../../bin/kiln ${package}/bin/kiln SYMBOLIC)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kiln kiln/*)
list(REMOVE_ITEM modules __pycache__)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kiln/${module} ${package}/${module} SYMBOLIC)
endforeach()

if(KILN_BUILD_COMPILER)
  add_custom_target(kiln_python DEPENDS _kiln kiln)
endif()

# An installed wheel gets its entry points from pyproject.toml.
set(metadata ${PROJECT_BINARY_DIR}/python/kiln_jit-${PROJECT_VERSION}.dist-info)
# That of another name or version would register the backend twice.
file(GLOB earlier ${PROJECT_BINARY_DIR}/python/*.dist-info)
file(REMOVE_RECURSE ${metadata} ${earlier})
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: kiln-jit\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\nkiln = kiln.torch:backend\n")
