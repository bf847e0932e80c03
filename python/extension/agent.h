#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Adds the class Agent, which python/kiln/_agent.py uses.
void BindAgent(nanobind::module_& module);

}  // namespace kiln::python
