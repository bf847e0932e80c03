#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Adds the connection to the agent, which python/kiln/_agent.py uses.
void BindAgent(nanobind::module_& module);

}  // namespace kiln::python
