#include "launcher.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "gpu_array.h"
#include "gpu_launch.h"
#include "kiln/base/error.h"
#include "kiln/runtime/memory.h"

namespace kiln::python {
namespace {

constexpr size_t kMostLayouts = 32;

std::optional<Number> ToNumber(nb::handle value) {
  if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
  if (PyUnicode_Check(value.ptr())) return ParseNumber(nb::str(value).c_str());
  // Arrays offer __index__ whatever their dtype, so its failure settles nothing.
  if (const nb::object whole = nb::steal(PyNumber_Index(value.ptr()))) {
    if (int64_t small = 0; nb::try_cast(whole, small)) return small;
    if (uint64_t large = 0; nb::try_cast(whole, large)) return large;
  }
  PyErr_Clear();
  if (double real = 0; nb::try_cast(value, real)) return real;
  return std::nullopt;
}

// An array that stands for a number must pass an input's checks, or its gradient or mask is lost.
void CheckScalar(nb::handle value, Py_ssize_t position, Loans& loans) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) return;
  const Library& library = LibraryOf(value);
  if (&library == &Foreign()) return;
  try {
    if (library.Borrow(value, Access::kRead, loans).dtype.code == kDLComplex) Invalid("is complex");
  } catch (const Error& error) {
    Fail(error.code(), "scalar {} {}", position, error.what());
  }
}

std::pmr::vector<Number> ToNumbers(nb::handle scalars, Loans& loans) {
  std::pmr::vector<Number> numbers(loans.memory());
  if (scalars.is_none()) return numbers;
  const Py_ssize_t count = PyUnicode_Check(scalars.ptr()) ? -1 : PySequence_Size(scalars.ptr());
  if (count < 0) {
    PyErr_Clear();
    Invalid("scalars= takes a sequence of numbers, not {}", nb::inst_name(scalars).c_str());
  }
  numbers.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    const nb::object value = Checked(PySequence_GetItem(scalars.ptr(), i));
    CheckScalar(value, i, loans);
    const std::optional<Number> number = ToNumber(value);
    if (!number) Invalid("scalar {} is {}, not a real number", i, Quote(nb::repr(value).c_str()));
    numbers.push_back(*number);
  }
  return numbers;
}

bool AnyNeedsGradient(const nb::tuple& tensors) {
  return std::ranges::any_of(ItemsOf(tensors), [](nb::handle tensor) {
    const Library* torch = AsTorch(tensor);
    return torch != nullptr && torch->NeedsGradient(tensor);
  });
}

// out= takes one array, or a tuple or list of them.
nb::tuple AsTuple(nb::handle out) {
  const bool is_many = PyTuple_Check(out.ptr()) || PyList_Check(out.ptr());
  return is_many ? nb::tuple(out) : nb::make_tuple(out);
}

// With no input to follow, the outputs are NumPy's on the host, and PyTorch's on a GPU if it is
// in use.
const Library& DefaultLibrary(const Target& target) {
  if (!target.is_cuda()) return NumPy();
  return ImportedModule(nb::str("torch")) ? Torch() : Foreign();
}

// The device of the first tensor. If that is not the kernel's kind, the launch will say so.
DLDevice DeviceOf(const Target& target, const Library& library, const Operands& inputs,
                  const Operands& outputs) {
  if (!target.is_cuda()) return kCpuDevice;
  const auto& views = inputs.views.empty() ? outputs.views : inputs.views;
  if (views.empty()) return {kDLCUDA, library.CurrentGpu()};
  const auto [type, id] = views.front().device;
  return type == kDLCUDA || type == kDLCUDAManaged ? DLDevice{kDLCUDA, id} : kCpuDevice;
}

}  // namespace

Operands Borrow(const nb::tuple& arrays, Access access, const char* role,
                const std::vector<std::string>& names, Loans& loans) {
  Operands operands(loans);
  const size_t count = arrays.size();
  operands.views.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const nb::handle array = PyTuple_GetItem(arrays.ptr(), static_cast<Py_ssize_t>(i));
    const Library& library = LibraryOf(array);
    if (i == 0 || (&library != operands.library && AsTorch(array) != nullptr)) {
      operands.library = &library;
    }
    if (&library == &Foreign() && !operands.foreign) operands.foreign = array;
    try {
      operands.views.push_back(library.Borrow(array, access, loans));
    } catch (const Error& error) {
      if (i < names.size()) Fail(error.code(), "{} {} {}", role, Quote(names[i]), error.what());
      const bool is_extra = access != Access::kWrite && !names.empty();
      Fail(error.code(), "{} {} {}{}", role, i, error.what(),
           is_extra ? "; numbers go in scalars=[...]" : "");
    }
  }
  return operands;
}

Launcher::Launcher(std::string_view artifact, TensorNames names)
    : names_(std::move(names)), kernels_{Load(artifact)}, memos_(kernel().plan().outputs.size()) {}

nb::tuple Launcher::Launch(nb::handle self, const nb::tuple& tensors,
                           const LaunchKeywords& keywords) {
  if (!keywords.out.is_none() || !keywords.stream.is_none()) {
    return LaunchDirectly(self, tensors, keywords);
  }
  const auto hand_over = [&](bool needs_gradient) {
    return self.attr("_hand_over")(tensors, keywords.scalars, needs_gradient);
  };
  // Training would be slow if it had to wait for the exception, as tracing does.
  if (AnyNeedsGradient(tensors)) {
    if (const nb::object results = hand_over(true); !results.is_none()) return nb::tuple(results);
  }
  try {
    return LaunchDirectly(self, tensors, keywords);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalid) throw;
    const nb::object results = hand_over(false);
    if (results.is_none()) throw;
    return nb::tuple(results);
  }
}

nb::tuple Launcher::LaunchDirectly(nb::handle self, const nb::tuple& tensors,
                                   const LaunchKeywords& keywords) {
  const auto [scalars, out, stream, peeked] = keywords;
  Loans loans;
  loans.peeked = peeked;
  const cuda::Stream named_stream = stream.is_none() ? nullptr : ToStream(stream);
  if (this->kernel().target().is_cuda()) loans.stream = named_stream;
  const std::pmr::vector<Number> numbers = ToNumbers(scalars, loans);
  const Operands inputs = Borrow(tensors, Access::kRead, "input", names_.inputs, loans);
  std::optional<Call> call;
  const std::shared_ptr<const Kernel> kernel = Select(self, tensors, inputs.views, numbers, call);

  const bool allocates = out.is_none();
  nb::tuple results = allocates ? nb::tuple() : AsTuple(out);
  Operands outputs = Borrow(results, Access::kWrite, "output", names_.outputs, loans);
  const Library* library = inputs.library != nullptr ? inputs.library : outputs.library;
  if (library == nullptr) library = &DefaultLibrary(kernel->target());
  const DLDevice device = DeviceOf(kernel->target(), *library, inputs, outputs);
  const bool has_torch = IsTorch(library) || IsTorch(outputs.library);
  if (has_torch) CheckTorchIsNotTracing();
  if (allocates) results = AllocateOutputs(*call, *library, device, outputs);

  const LaunchOptions options{.scalars = numbers};
  try {
    if (device.device_type == kDLCUDA) {
      const GpuLaunch launch{
          .kernel = *kernel,
          .results = results,
          .outputs = outputs.views,
          .gpu = device,
          .has_torch = has_torch,
          .has_foreign = inputs.foreign || outputs.foreign || library == &Foreign(),
          .names_stream = !stream.is_none()};
      RunOnGpu(launch, std::move(*call), options, loans);
    } else {
      AdoptTorchThreadCount();
      std::optional<nb::gil_scoped_release> unlocked;
      if (!call->IsBrief()) unlocked.emplace();
      std::move(*call).Run(outputs.views, options);
    }
  } catch (const OutOfMemory& error) {
    library->RaiseOutOfMemory(error.what());
    throw;
  }

  if (!allocates) {
    for (const nb::handle array : ItemsOf(results)) LibraryOf(array).MarkWritten(array);
  } else if (library == &Foreign() && inputs.foreign) {
    return Adopt(results, inputs.foreign);
  }
  return results;
}

void Launcher::MarkBools(const std::vector<size_t>& outputs) {
  for (const size_t output : outputs) {
    if (output >= is_bool_.size() || kernel().plan().outputs[output].dtype != kU8) {
      Invalid("output {} is not a mask", output);
    }
    is_bool_[output] = true;
  }
}

void Launcher::Check() const {
  const std::vector<std::shared_ptr<Kernel>> kernels = kernels_;
  const nb::gil_scoped_release unlocked;
  for (const auto& kernel : kernels) kernel->Check();
}

void Launcher::AssertFaults(const std::string& label) {
  label_ = label;
  for (const auto& kernel : kernels_) kernel->AssertFaults(label);
}

std::shared_ptr<Kernel> Launcher::Load(std::string_view artifact) const {
  const std::optional<std::string> label = label_;
  const nb::gil_scoped_release unlocked;  // Loading waits for the GPU.
  auto kernel = std::make_shared<Kernel>(artifact, names_);
  if (label) kernel->AssertFaults(*label);
  return kernel;
}

nb::tuple Launcher::Adopt(const nb::tuple& results, nb::handle like) const {
  std::vector<int> sizes;
  for (const TensorSpec& output : kernel().plan().outputs) sizes.push_back(SizeOf(output.dtype));
  const nb::object adopt = nb::module_::import_("kiln._foreign").attr("adopt");
  return nb::tuple(adopt(results, like, names_.outputs, sizes));
}

std::shared_ptr<const Kernel> Launcher::Select(nb::handle self, const nb::tuple& tensors,
                                               std::span<const DLTensor> inputs,
                                               std::span<const Number> scalars,
                                               std::optional<Call>& call) {
  // The next launch raises a fault, whichever layout it has.
  for (size_t i = 1; i < kernels_.size(); ++i) kernels_[i]->Poll();
  for (auto kernel = kernels_.begin(); kernel != kernels_.end(); ++kernel) {
    if (call.emplace(**kernel, inputs, scalars).strides_match()) {
      std::rotate(kernels_.begin(), kernel, kernel + 1);
      return kernels_.front();
    }
    (*kernel)->Poll();
  }
  call.reset();
  const auto artifact = nb::cast<nb::bytes>(self.attr("_compile_for")(tensors));
  std::shared_ptr<Kernel> kernel = Load({artifact.c_str(), artifact.size()});
  kernels_.insert(kernels_.begin(), kernel);
  if (kernels_.size() > kMostLayouts) kernels_.pop_back();
  call.emplace(*kernel, inputs, scalars);
  return kernel;
}

nb::tuple Launcher::AllocateOutputs(const Call& call, const Library& library, DLDevice device,
                                    Operands& outputs) {
  const size_t count = memos_.size();
  auto results =
      nb::steal<nb::tuple>(Checked(PyTuple_New(static_cast<Py_ssize_t>(count))).release());
  outputs.views.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const NewArray request{kernel().plan().outputs[i].dtype, call.output_shape(i), device,
                           memos_[i], is_bool_[i]};
    nb::object array = library.Allocate(request, outputs.views[i]);
    PyTuple_SetItem(results.ptr(), static_cast<Py_ssize_t>(i), array.release().ptr());
  }
  return results;
}

}  // namespace kiln::python
