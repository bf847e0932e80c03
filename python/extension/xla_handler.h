#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// The handlers through which XLA runs kernels, on its own threads and streams and without the GIL.
void BindXlaHandlers(nanobind::module_& module);

}  // namespace kiln::python
