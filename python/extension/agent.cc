#include "agent.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kiln/agent/agent.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

// Raises what a handler raises, such as KeyboardInterrupt.
void RunSignalHandlers() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::object Ask(Agent& agent, const std::vector<nb::bytes>& request, size_t reply_count) {
  std::vector<std::string_view> views;
  views.reserve(request.size());
  for (const nb::bytes& part : request) views.emplace_back(part.c_str(), part.size());
  std::optional<std::vector<Message>> replies;
  {
    const nb::gil_scoped_release unlocked;
    replies = agent.Ask(views, reply_count, RunSignalHandlers);
  }
  if (!replies) return nb::none();
  nb::list messages;
  for (const Message& reply : *replies) {
    nb::list parts;
    for (const std::string& part : reply) parts.append(nb::bytes(part.data(), part.size()));
    messages.append(parts);
  }
  return messages;
}

}  // namespace

void BindAgent(nb::module_& module) {
  nb::class_<Agent>(module, "Agent")
      .def(nb::init())
      .def("ask", Ask)
      .def_prop_ro("is_current", &Agent::IsCurrent)
      .def_prop_ro("ending", &Agent::ending)
      .def_prop_ro("pid", &Agent::pid);
}

}  // namespace kiln::python
