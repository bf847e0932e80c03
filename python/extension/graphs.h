#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// The graph library's shape rules and transformations, on JSON text. They need no compiler.
void BindGraphs(nanobind::module_& module);

}  // namespace kiln::python
