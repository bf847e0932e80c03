kiln_test(codegen kiln::graph kiln::codegen)
