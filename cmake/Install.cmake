# Installs these components:
#   sdk       headers, libraries, .proto files, and the files for find_package and pkg-config
#   program   bin/kiln
#   libraries (with KILN_INSTALL_DEPENDENCIES) what those two need, in lib/kiln
#   nvrtc     (likewise) NVRTC, for the program to compile for CUDA
#   notices   (likewise) the licences of all that, in share/doc/kiln
#   python    the package, under KILN_INSTALL_PYTHONDIR
#   metadata  the package's entry points and its link to the program; a wheel has its own
include(GNUInstallDirs)
include(CMakeDependentOption)
include(CMakePackageConfigHelpers)

# A checkout's pixi environment may vanish, so nothing installed may depend on it.
string(COMPARE EQUAL "$ENV{PIXI_PROJECT_NAME}" kiln in_own_environment)
cmake_dependent_option(KILN_INSTALL_DEPENDENCIES "Install the conda environment's libraries too"
  ${in_own_environment} KILN_BUILD_COMPILER OFF)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
set(private_libdir ${CMAKE_INSTALL_LIBDIR}/kiln)
set(headers ${CMAKE_INSTALL_INCLUDEDIR}/kiln)
set(include_dirs ${CMAKE_INSTALL_INCLUDEDIR} ${headers}/third_party)

set(sdk_targets base agent runtime graph proto rpc cache pipeline client)
list(TRANSFORM sdk_targets PREPEND kiln_)
install(TARGETS ${sdk_targets} EXPORT kiln-targets COMPONENT sdk INCLUDES DESTINATION ${include_dirs})
install(TARGETS kiln_c EXPORT kiln-c-targets COMPONENT sdk INCLUDES DESTINATION ${include_dirs})
foreach(export IN ITEMS kiln-targets kiln-c-targets)
  install(EXPORT ${export} NAMESPACE kiln:: DESTINATION ${config_dir} COMPONENT sdk)
endforeach()

# Only headers that need no other package's.
install(DIRECTORY src/kiln/base src/kiln/runtime src/kiln/graph
  DESTINATION ${headers} COMPONENT sdk FILES_MATCHING PATTERN "*.h"
  REGEX "/(cuda|host|grad|wire|c_boundary.h|json_fields.h|[a-z]+_json.h)$" EXCLUDE)
foreach(header IN ITEMS cache/options.h rpc/options.h client/options.h client/client.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES src/kiln/${header} DESTINATION ${headers}/${folder} COMPONENT sdk)
endforeach()
install(DIRECTORY ${PROJECT_BINARY_DIR}/include/dlpack DESTINATION ${headers}/third_party COMPONENT sdk)
install(DIRECTORY proto DESTINATION ${CMAKE_INSTALL_DATADIR}/kiln COMPONENT sdk)

configure_package_config_file(cmake/kiln-config.cmake.in kiln-config.cmake
  INSTALL_DESTINATION ${config_dir} PATH_VARS CMAKE_INSTALL_BINDIR private_libdir)
write_basic_package_version_file(kiln-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kiln-config.cmake ${PROJECT_BINARY_DIR}/kiln-config-version.cmake
  cmake/program_path.cc DESTINATION ${config_dir} COMPONENT sdk)
file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/kiln.pc.in kiln.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT sdk)

if(KILN_BUILD_COMPILER)
  install(TARGETS kiln EXPORT kiln-program-targets COMPONENT program)
  install(EXPORT kiln-program-targets NAMESPACE kiln:: DESTINATION ${config_dir} COMPONENT program)
endif()

if(KILN_INSTALL_DEPENDENCIES)
  set(KILN_ENVIRONMENT $ENV{CONDA_PREFIX} CACHE PATH "The conda environment of this build")
  set(staged "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}")
  function(kiln_install_by_script component script)
    list(JOIN ARGN "\" \"" arguments)
    install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
      COMMAND \"${CMAKE_COMMAND}\" -E env \"CONDA_PREFIX=${KILN_ENVIRONMENT}\" \"STRIP=${CMAKE_STRIP}\"
              \"${KILN_ENVIRONMENT}/bin/python3\" \"${PROJECT_SOURCE_DIR}/scripts/${script}\"
              \"${arguments}\")"
      COMPONENT ${component})
  endfunction()
  kiln_install_by_script(libraries bundle.py
    --only-libraries "${staged}/${private_libdir}" $<TARGET_FILE:kiln>)

  file(GLOB nvrtc ${KILN_ENVIRONMENT}/lib/libnvrtc*.so.*)
  list(FILTER nvrtc INCLUDE REGEX "/libnvrtc(\\.so|-builtins\\.so\\.[0-9]+)\\.[0-9]+$")
  foreach(library IN LISTS nvrtc)
    cmake_path(GET library FILENAME name)
    file(REAL_PATH ${library} library)
    install(FILES ${library} RENAME ${name} DESTINATION ${private_libdir} COMPONENT nvrtc)
  endforeach()
  kiln_install_by_script(notices notices.py
    "${staged}/${CMAKE_INSTALL_DOCDIR}" --libraries-of $<TARGET_FILE:kiln> --bundled ${nvrtc})

  # conda-forge's compiler adds the environment to every run path, which CMake cannot take out.
  find_program(KILN_PATCHELF patchelf REQUIRED)
  function(kiln_use_private_libraries folder file component)
    file(RELATIVE_PATH path /${folder} /${private_libdir})
    install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
      COMMAND \"${KILN_PATCHELF}\" --force-rpath --set-rpath \"$ORIGIN/${path}\"
              \"${staged}/${folder}/${file}\")"
      COMPONENT ${component})
  endfunction()
  kiln_use_private_libraries(${CMAKE_INSTALL_BINDIR} kiln program)
  kiln_use_private_libraries(${CMAKE_INSTALL_LIBDIR} $<TARGET_FILE_NAME:kiln_c> sdk)
endif()

if(KILN_BUILD_PYTHON)
  set(KILN_INSTALL_PYTHONDIR ${CMAKE_INSTALL_LIBDIR}/python CACHE STRING
    "The folder that receives the Python package, relative to the prefix")
  set(package ${KILN_INSTALL_PYTHONDIR}/kiln)
  install(TARGETS _kiln DESTINATION ${package} COMPONENT python)
  install(DIRECTORY python/kiln/ DESTINATION ${package} COMPONENT python
    PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/python/kiln_jit-${PROJECT_VERSION}.dist-info
    DESTINATION ${KILN_INSTALL_PYTHONDIR} COMPONENT metadata)
endif()

if(KILN_BUILD_PYTHON AND KILN_BUILD_COMPILER)
  install(CODE "
    get_filename_component(prefix \"\${CMAKE_INSTALL_PREFIX}\" ABSOLUTE)
    get_filename_component(folder \"${package}/bin\" ABSOLUTE BASE_DIR \"\${prefix}\")
    file(RELATIVE_PATH program \"\${folder}\" \"\${prefix}/${CMAKE_INSTALL_BINDIR}/kiln\")
    file(MAKE_DIRECTORY \"\$ENV{DESTDIR}\${folder}\")
    file(CREATE_LINK \"\${program}\" \"\$ENV{DESTDIR}\${folder}/kiln\" SYMBOLIC)"
    COMPONENT metadata)
endif()
