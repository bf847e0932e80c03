# Through libkiln.so, as a framework meets it.
find_package(Threads REQUIRED)
kiln_test(c_api kiln::c Threads::Threads)
add_dependencies(c_api_test kiln)
set_tests_properties(c_api PROPERTIES ENVIRONMENT_MODIFICATION "KILN_SERVER=unset:")
