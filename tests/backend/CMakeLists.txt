kiln_test(backend kiln::jit kiln::runtime)
