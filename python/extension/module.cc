#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "agent.h"
#include "bernoulli.h"
#include "dispatch.h"
#include "gpu_array.h"
#include "graphs.h"
#include "kiln/base/error.h"
#include "kiln/runtime/artifact.h"
#include "launcher.h"
#include "xla_handler.h"

namespace kiln::python {
namespace {

std::string_view ViewOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void Raise(const Error& error) {
  const std::string_view text = error.what();
  const nb::object message = Checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
  const nb::object raised = nb::module_::import_("kiln.errors")
                                .attr("from_code")(static_cast<int>(error.code()), message);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void TranslateError(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    Raise(error);
  }
}

LaunchKeywords ReadKeywords(PyObject* keywords) {
  LaunchKeywords read;
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; keywords != nullptr && PyDict_Next(keywords, &at, &name, &value) != 0;) {
    if (PyUnicode_CompareWithASCIIString(name, "scalars") == 0) {
      read.scalars = value;
    } else if (PyUnicode_CompareWithASCIIString(name, "out") == 0) {
      read.out = value;
    } else if (PyUnicode_CompareWithASCIIString(name, "stream") == 0) {
      read.stream = value;
    } else {
      Invalid("a kernel takes its inputs by position, and scalars=, out= and stream=, but not {}",
              Quote(nb::str(name).c_str()));
    }
  }
  return read;
}

// Runs the body of a type's slot, where nanobind does not translate exceptions.
PyObject* InSlot(const auto& body) {
  try {
    try {
      return body().release().ptr();
    } catch (const Error& error) {
      Raise(error);
    }
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Calls are slots, since a bound method would unpack and repack the arguments every time.
PyObject* CallLauncher(PyObject* self, PyObject* tensors, PyObject* keywords) {
  return InSlot([&] {
    if (!nb::inst_ready(self)) Invalid("the kernel has no code: get one from kiln.compile");
    return nb::inst_ptr<Launcher>(self)->Launch(self, nb::borrow<nb::tuple>(tensors),
                                                ReadKeywords(keywords));
  });
}

PyObject* CallDispatcher(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return InSlot([&] { return Dispatch(self, nb::borrow<nb::tuple>(arguments), keywords); });
}

// TorchDynamo would trace into a Python property. It reads a native one, and guards on its value.
void* TokenProperty() {
  static std::array<PyGetSetDef, 2> properties = {
      {{"_token",
        [](PyObject* self, void*) { return PyObject_CallMethod(self, "_get_token", nullptr); }}}};
  return properties.data();
}

// Unlike an assignment in Python, this leaves the type's slots as they are.
void SetBesideSlots(nb::handle type, const nb::str& name, nb::handle value) {
  if (PyType_Check(type.ptr()) == 0) throw nb::type_error("expected a class");
  const nb::object members = Checked(PyObject_GenericGetDict(type.ptr(), nullptr));
  members[name] = value;
  PyType_Modified(reinterpret_cast<PyTypeObject*>(type.ptr()));
}

nb::list Describe(const nb::tuple& arrays) {
  Loans loans;
  nb::list descriptions;
  for (const DLTensor& view : Borrow(arrays, Access::kInspect, "input", {}, loans).views) {
    const std::optional<DType> dtype = FromDLPack(view.dtype);
    if (!dtype) Invalid("input {} has a dtype that kiln lacks", descriptions.size());
    const int strides = view.strides != nullptr ? view.ndim : 0;
    nb::dict description;
    description["dtype"] = std::string(NameOf(*dtype));
    description["shape"] = std::vector(view.shape, view.shape + view.ndim);
    description["strides"] = std::vector(view.strides, view.strides + strides);
    description["gpu"] =
        view.device.device_type == kDLCUDA ? std::optional(view.device.device_id) : std::nullopt;
    descriptions.append(description);
  }
  return descriptions;
}

// Copies a row-major array into a new one of `library`'s. One of the two is on a GPU.
nb::object Transfer(nb::handle array, const Library& library, DLDevice device) {
  Loans loans;
  loans.stream = nullptr;  // The default stream.
  const Operands source = Borrow(nb::make_tuple(array), Access::kInspect, "array", {}, loans);
  const DLTensor& from = source.views[0];
  const std::optional<DType> dtype = FromDLPack(from.dtype);
  if (!dtype) Invalid("the array has a dtype that kiln lacks");
  if (!IsRowMajor(from)) Invalid("the array is not row-major");
  const DLDevice gpu = device.device_type == kDLCUDA ? device : from.device;
  if (gpu.device_type != kDLCUDA) Invalid("the array is not on a GPU");
  OutputMemo memo;
  DLTensor to{.device = device};
  nb::object copy = library.Allocate({*dtype, ShapeOf(from), device, memo}, to);
  const bool follows_torch = IsTorch(source.library) && from.device.device_type == kDLCUDA;
  const cuda::Stream writer = follows_torch ? TorchStream(gpu) : nullptr;
  const nb::gil_scoped_release unlocked;
  const cuda::Device& owner = cuda::Device::Get(gpu.device_id);
  cuda::WaitFor(owner, writer);
  owner.Copy(to.data, static_cast<std::byte*>(from.data) + from.byte_offset,
             ByteCount(*dtype, ShapeOf(from)));
  return copy;
}

void DrawIntoArray(nb::handle generator, double p, nb::handle mask) {
  Loans loans;
  const DLTensor view = Borrow(nb::make_tuple(mask), Access::kWrite, "array", {}, loans).views[0];
  if (view.device.device_type != kDLCPU || FromDLPack(view.dtype) != kU8 || !IsRowMajor(view)) {
    Invalid("the array is not row-major bytes on the host");
  }
  auto* bytes = static_cast<uint8_t*>(view.data) + view.byte_offset;
  DrawBernoulli(generator, p, {bytes, ByteCount(kU8, ShapeOf(view))});
}

void BindLauncher(nb::module_& module) {
  using Names = std::vector<std::string>;
  static const std::array<PyType_Slot, 3> kSlots = {
      {{Py_tp_call, reinterpret_cast<void*>(CallLauncher)}, {Py_tp_getset, TokenProperty()}}};
  nb::class_<Launcher>(module, "Launcher", nb::type_slots(kSlots.data()))
      .def("__init__",
           [](Launcher* self, const nb::bytes& artifact, Names inputs, Names outputs) {
             new (self) Launcher(ViewOf(artifact), {std::move(inputs), std::move(outputs)});
           })
      .def("check", &Launcher::Check)
      .def("_launch_directly",
           [](nb::pointer_and_handle<Launcher> self, const nb::tuple& tensors, nb::handle scalars) {
             return self.p->LaunchDirectly(self.h, tensors, {.scalars = scalars});
           })
      .def("_mark_bools", &Launcher::MarkBools)
      .def("_assert_faults", &Launcher::AssertFaults)
      .def_prop_ro("target", [](const Launcher& self) { return self.kernel().target().ToString(); })
      .def_prop_ro("input_names", [](const Launcher& self) { return self.kernel().names().inputs; })
      .def_prop_ro("output_names",
                   [](const Launcher& self) { return self.kernel().names().outputs; })
      .def_prop_ro("scalar_count",
                   [](const Launcher& self) { return self.kernel().plan().scalar_count; });
}

void BindDispatcher(nb::module_& module) {
  struct Dispatcher {};  // Its state is in the Python subclass, where the collector sees it.
  static const std::array<PyType_Slot, 3> kSlots = {
      {{Py_tp_call, reinterpret_cast<void*>(CallDispatcher)}, {Py_tp_getset, TokenProperty()}}};
  const nb::class_<Dispatcher> type(module, "Dispatcher", nb::type_slots(kSlots.data()));
  module.def("guards_hold", GuardsHold);
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_kiln, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace kiln::python;
  nb::set_leak_warnings(false);  // A framework's caches may well hold kernels at exit.
  nb::register_exception_translator(TranslateError);
  module.attr("VERSION") = KILN_VERSION;
  module.def("describe", Describe);
  module.def("copy_to_gpu",
             [](nb::handle array, int gpu) { return Transfer(array, Foreign(), {kDLCUDA, gpu}); });
  module.def("copy_to_numpy",
             [](nb::handle array) { return Transfer(array, NumPy(), kiln::kCpuDevice); });
  module.def("count_tensors", [](const nb::bytes& artifact) {
    const kiln::Plan plan = kiln::ParseArtifact(ViewOf(artifact)).plan;
    return nb::make_tuple(plan.inputs.size(), plan.outputs.size());
  });
  module.def("draw_bernoulli", DrawIntoArray);
  module.def("in_bounds", InBounds);
  module.def("set_beside_slots", SetBesideSlots);
  module.def("resolve_target", [](const std::string& text, int gpu) {
    return kiln::ResolveTarget(text, gpu).ToString();
  });
  BindAgent(module);
  BindDispatcher(module);
  BindGpuArray(module);
  BindGraphs(module);
  BindLauncher(module);
  BindXlaHandlers(module);
}
