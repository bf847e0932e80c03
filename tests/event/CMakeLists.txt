kiln_test(event kiln::graph kiln::proto kiln::codegen)
