kiln_test(client kiln::client)
add_dependencies(client_test kiln)
