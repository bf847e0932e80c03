#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

namespace nb = nanobind;

// A call of a kiln.jit function. It runs what `self._entries` holds for arguments of these types
// and shapes, or else leaves the call to `self._trace_and_call`. `keywords` may be null.
nb::object Dispatch(nb::handle self, const nb::tuple& arguments, nb::handle keywords);

// A guard is (function, arguments, value). It holds if the call still gives that value.
bool GuardsHold(const nb::tuple& guards);

}  // namespace kiln::python
