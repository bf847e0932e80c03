#include "agent.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kiln/agent/connection.h"
#include "kiln/cache/trace.h"
#include "kiln/runtime/artifact.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;
using agent::Connection;
using agent::Verb;

// Raises what a handler raises, such as KeyboardInterrupt. nb::gil_scoped_acquire would not do: in
// a daemon thread that has outlived the interpreter, it makes a new state and crashes.
void RunSignalHandlers(PyThreadState* thread) {
  PyEval_RestoreThread(thread);
  std::exception_ptr raised;
  if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nb::python_error());
  PyEval_SaveThread();
  if (raised) std::rethrow_exception(raised);
}

void WithoutTheGil(const std::function<void()>& wait) {
  const nb::gil_scoped_release unlocked;
  wait();
}

// From what describe() gives.
agent::Example ToExample(const nb::dict& example) {
  using Integers = std::vector<int64_t>;
  return {ParseDType(nb::cast<std::string>(example["dtype"])).value(),
          nb::cast<Integers>(example["shape"]), nb::cast<Integers>(example["strides"]),
          example.contains("varying") ? nb::cast<std::vector<bool>>(example["varying"])
                                      : std::vector<bool>()};
}

// It borrows the bytes of a kiln._agent.Job.
agent::Job ToJob(nb::handle from) {
  const nb::object source = from.attr("source");
  const auto bytes = nb::cast<nb::bytes>(source.attr("data"));
  agent::Job job{.bytes = {bytes.c_str(), bytes.size()},
                 .format = nb::cast<bool>(source.attr("is_region")) ? agent::GraphFormat::kRegion
                                                                    : agent::GraphFormat::kJson,
                 .bind = static_cast<bool>(nb::bool_(from.attr("bind")))};
  if (const nb::object examples = from.attr("examples"); !examples.is_none()) {
    job.examples.emplace();
    for (const nb::handle x : examples) job.examples->push_back(ToExample(nb::cast<nb::dict>(x)));
  }
  return job;
}

// The fields of a kiln._agent.Reply, or an error's code and message.
nb::tuple FromOutcome(const agent::Outcome& outcome) {
  if (const auto* error = std::get_if<Error>(&outcome)) {
    return nb::make_tuple(static_cast<int>(error->code()), error->what());
  }
  const auto& answer = std::get<agent::Answer>(outcome);
  return nb::make_tuple(nb::bytes(answer.payload.data(), answer.payload.size()), answer.inputs,
                        answer.outputs, answer.key, answer.origin, answer.fingerprint,
                        answer.fallbacks);
}

std::vector<agent::Outcome> Await(Connection& connection, agent::Request request) {
  request.artifact_abi = kArtifactAbi;
  return connection.Ask(std::move(request),
                        {.around = WithoutTheGil,
                         .on_wait = std::bind_front(RunSignalHandlers, PyThreadState_Get())});
}

nb::list Ask(Connection& connection, Verb verb, const nb::tuple& jobs, std::string target,
             std::optional<std::string> server, bool cache, std::vector<std::string> wrt,
             bool passes, bool ir, bool code, bool picture) {
  agent::Request request{.verb = verb,
                         .target = std::move(target),
                         .server = std::move(server),
                         .cache = cache,
                         .wrt = std::move(wrt),
                         .passes = passes,
                         .ir = ir,
                         .code = code,
                         .picture = picture};
  for (const nb::handle job : jobs) request.jobs.push_back(ToJob(job));
  nb::list outcomes;
  for (const agent::Outcome& outcome : Await(connection, std::move(request))) {
    outcomes.append(FromOutcome(outcome));
  }
  return outcomes;
}

// The trace, its origin, the trouble, and whether we hold the lease.
nb::tuple AskAboutTrace(Connection& connection, Verb verb, std::string key, std::string claim,
                        const nb::bytes& trace) {
  const agent::Outcome outcome = Await(connection, {.verb = verb,
                                                    .jobs = {{{trace.c_str(), trace.size()}}},
                                                    .trace_key = std::move(key),
                                                    .claim = std::move(claim)})[0];
  if (const auto* error = std::get_if<Error>(&outcome)) throw *error;
  const auto& answer = std::get<agent::Answer>(outcome);
  return nb::make_tuple(nb::bytes(answer.payload.data(), answer.payload.size()), answer.origin,
                        answer.trouble, answer.leased);
}

bool AreTracesEnabled() { return Setting("KILN_TRACES", true) && !Setting("KILN_NO_CACHE", false); }

}  // namespace

void BindAgent(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Verb>(module, "Verb")
      .value("compile", Verb::kCompile)
      .value("explain", Verb::kExplain)
      .value("hash", Verb::kHash)
      .value("grad", Verb::kGrad)
      .value("claim_trace", Verb::kClaimTrace)
      .value("put_trace", Verb::kPutTrace)
      .value("end_claim", Verb::kEndClaim);
  module.def("are_traces_enabled", AreTracesEnabled);
  module.attr("MAX_TRACE_BYTES") = kMaxTraceBytes;
  nb::class_<Agent>(module, "Agent").def_prop_ro("pid", &Agent::pid);
  nb::class_<Connection>(module, "Connection")
      .def("ask", Ask, "verb"_a, "jobs"_a, "target"_a = "", "server"_a = nb::none(),
           "cache"_a = true, "wrt"_a = nb::tuple(), "passes"_a = false, "ir"_a = false,
           "code"_a = false, "picture"_a = false)
      .def("ask_about_trace", AskAboutTrace)
      .def_prop_ro("_child", &Connection::agent);
  module.attr("connection") = nb::cast(&Connection::OfThisProcess(), nb::rv_policy::reference);
}

}  // namespace kiln::python
