// The native half of tests/simulator/__init__.py.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "kiln/base/error.h"
#include "kiln/cli/example_layout.h"
#include "kiln/codegen/event/schedule_events.h"
#include "kiln/codegen/pipeline.h"
#include "tests/simulator/machine/simulator.h"

namespace kiln::simulator {
namespace {

namespace nb = nanobind;

using Extents = std::vector<int64_t>;
// An address, a dtype, a shape, and strides unless it is row-major.
using Tensor = std::tuple<uint64_t, std::string, Extents, Extents>;
using Tensors = std::vector<Tensor>;
using Scalars = std::vector<std::variant<int64_t, uint64_t, double>>;

std::vector<DLTensor> ViewsOf(const Tensors& tensors) {
  std::vector<DLTensor> views;
  for (const auto& [address, dtype, shape, strides] : tensors) {
    views.push_back(
        DenseTensor(reinterpret_cast<void*>(address), ParseDType(dtype).value(), shape, kDevice));
    if (!strides.empty()) views.back().strides = const_cast<int64_t*>(strides.data());
  }
  return views;
}

std::vector<Number> NumbersOf(const Scalars& scalars) {
  std::vector<Number> numbers;
  for (const auto& scalar : scalars) {
    numbers.push_back(std::visit([](auto value) { return Number(value); }, scalar));
  }
  return numbers;
}

Program ReadProgram(std::string_view source, bool is_region, const std::optional<Tensors>& inputs,
                    bool bind) {
  if (!inputs && !is_region) return ParseJson(source);
  std::vector<cli::Example> examples;
  std::vector<TensorType> types;
  for (const auto& [address, dtype, shape, strides] : inputs.value_or(Tensors())) {
    examples.push_back({ParseDType(dtype).value(), shape, strides});
    types.push_back({examples.back().dtype, Shape(shape.begin(), shape.end())});
  }
  if (is_region) return cli::FitToExamples(ParseRegion(source, types), examples, /*bind=*/false);
  return cli::FitToExamples(ParseJson(source), examples, bind);
}

// A graph, scheduled for one layout of its inputs.
struct Simulation {
  Simulation(const nb::bytes& source, bool is_region, const std::optional<Tensors>& examples,
             bool bind, const std::string& target_name, std::optional<uint64_t> seed) {
    const Target target = Target::Parse(target_name);
    const Program program = ReadProgram({source.c_str(), source.size()}, is_region, examples, bind);
    const Program canonical = Canonicalize(program);
    const Graph* graph = std::get_if<Graph>(&canonical);
    ScheduledProgram scheduled =
        graph != nullptr ? Schedule(*graph, target, seed ? DrawAtRandom(*seed) : Steering())
                         : Schedule(std::get<EventKernel>(canonical), target);

    for (const KernelSummary& summary : scheduled.summaries) schedules.push_back(summary.schedule);
    const ProgramSignature signature = SignatureOf(program);
    for (const auto& input : signature.inputs) names.inputs.push_back(input.name);
    for (const auto& output : signature.outputs) names.outputs.push_back(output.name);
    kernel = Load(std::move(scheduled), target, names);
  }

  // Each output's dtype and shape, or nothing if the inputs have another layout.
  auto OutputTypes(const Tensors& inputs, const Scalars& scalars) const {
    std::optional<std::vector<std::pair<std::string, Extents>>> types;
    const std::vector<DLTensor> views = ViewsOf(inputs);
    const Call call(*kernel, views, NumbersOf(scalars));
    if (!call.strides_match()) return types;
    types.emplace();
    for (const TensorSpec& output : kernel->plan().outputs) {
      const std::span<const int64_t> shape = call.output_shape(types->size());
      types->emplace_back(NameOf(output.dtype), Extents(shape.begin(), shape.end()));
    }
    return types;
  }

  void Launch(const Tensors& inputs, const Tensors& outputs, const Scalars& scalars) const {
    kernel->Launch(ViewsOf(inputs), ViewsOf(outputs), {.scalars = NumbersOf(scalars)});
  }

  std::vector<std::string> schedules;
  TensorNames names;
  std::shared_ptr<Kernel> kernel;
};

void TranslateError(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const std::string_view text = error.what();
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
    const nb::object raised = nb::module_::import_("kiln.errors")
                                  .attr("from_code")(static_cast<int>(error.code()), message);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace
}  // namespace kiln::simulator

NB_MODULE(_kiln_simulator, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace kiln::simulator;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(TranslateError);
  const nb::object error = nb::module_::import_("kiln.errors").attr("Error");
  const nb::exception<Violation> violation(module, "Violation", error);
  const nb::exception<Unsupported> unsupported(module, "Unsupported", error);
  nb::class_<Simulation>(module, "Simulation")
      .def(nb::init<const nb::bytes&, bool, const std::optional<Tensors>&, bool, const std::string&,
                    std::optional<uint64_t>>(),
           nb::arg("source"), nb::arg("is_region"), nb::arg("examples").none(), nb::arg("bind"),
           nb::arg("target"), nb::arg("seed").none())
      .def("output_types", &Simulation::OutputTypes)
      .def("launch", &Simulation::Launch)
      .def_ro("schedules", &Simulation::schedules)
      .def_prop_ro("input_names", [](const Simulation& self) { return self.names.inputs; })
      .def_prop_ro("output_names", [](const Simulation& self) { return self.names.outputs; });
}
