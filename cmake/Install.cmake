# Installs these components:
#   sdk      headers, libraries, .proto files and the files for find_package(kiln)
#   program  bin/kiln
#   python   the package, under KILN_INSTALL_PYTHONDIR
#   metadata the package's entry points, through which torch.compile finds it; a wheel has its own
#   wheel    (only when named) the program inside the package, with every library that it needs
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
set(sdk_targets base runtime graph proto rpc cache pipeline client)
list(TRANSFORM sdk_targets PREPEND kiln_)
install(TARGETS ${sdk_targets} EXPORT kiln-targets COMPONENT sdk
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS kiln_c EXPORT kiln-c-targets COMPONENT sdk
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(export IN ITEMS kiln-targets kiln-c-targets)
  install(EXPORT ${export} NAMESPACE kiln:: DESTINATION ${config_dir} COMPONENT sdk)
endforeach()
install(DIRECTORY src/kiln/base src/kiln/runtime src/kiln/graph src/kiln/cache src/kiln/rpc src/kiln/client
  DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kiln COMPONENT sdk FILES_MATCHING PATTERN "*.h")
install(DIRECTORY proto DESTINATION ${CMAKE_INSTALL_DATADIR}/kiln COMPONENT sdk)
write_basic_package_version_file(kiln-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/kiln-config.cmake ${PROJECT_BINARY_DIR}/kiln-config-version.cmake
  DESTINATION ${config_dir} COMPONENT sdk)

if(KILN_BUILD_COMPILER)
  install(TARGETS kiln COMPONENT program)
endif()

if(KILN_BUILD_PYTHON)
  set(KILN_INSTALL_PYTHONDIR ${CMAKE_INSTALL_LIBDIR}/python CACHE STRING
    "The folder that receives the Python package, relative to the prefix")
  set(package ${KILN_INSTALL_PYTHONDIR}/kiln)
  install(TARGETS _kiln DESTINATION ${package} COMPONENT python)
  install(DIRECTORY python/kiln/ DESTINATION ${package} COMPONENT python
    PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/python/kiln-${PROJECT_VERSION}.dist-info
    DESTINATION ${KILN_INSTALL_PYTHONDIR} COMPONENT metadata)
endif()

if(KILN_BUILD_PYTHON AND KILN_BUILD_COMPILER)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND \"python3\" \"${PROJECT_SOURCE_DIR}/scripts/bundle.py\"
            \"\${CMAKE_INSTALL_PREFIX}/${package}\" \"$<TARGET_FILE:kiln>\")"
    COMPONENT wheel EXCLUDE_FROM_ALL)
  # A process has one libgomp.so.1, whichever package loads first. So prefer PyTorch's, then the
  # environment's, and only then the program's.
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND \"${KILN_PATCHELF}\" --set-rpath \"$ORIGIN/../torch/lib:$ORIGIN/../../..:$ORIGIN/lib\"
            \"\${CMAKE_INSTALL_PREFIX}/${package}/$<TARGET_FILE_NAME:_kiln>\")"
    COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
