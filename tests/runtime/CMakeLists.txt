kiln_test(runtime kiln::runtime)
