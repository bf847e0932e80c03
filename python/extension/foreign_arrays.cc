// The arrays of any other library, through the __dlpack__ protocol.

#include <algorithm>
#include <optional>

#include "arrays.h"
#include "gpu_array.h"
#include "kiln/base/error.h"
#include "kiln/runtime/array.h"

namespace kiln::python {
namespace {

std::optional<int> GpuOf(nb::handle array) {
  if (!nb::hasattr(array, "__dlpack_device__")) return std::nullopt;
  const nb::object device = array.attr("__dlpack_device__")();
  const auto type = nb::cast<int>(nb::int_(device[0]));
  if (type != kDLCUDA && type != kDLCUDAManaged) return std::nullopt;
  return nb::cast<int>(nb::int_(device[1]));
}

bool IsJax(nb::handle array, bool traced = false) {
  const nb::handle jax = ImportedModule(nb::str("jax"));
  return jax && nb::isinstance(array, traced ? nb::getattr(jax.attr("core"), "Tracer")
                                             : nb::getattr(jax, "Array"));
}

nb::object Export(nb::handle array, std::optional<cuda::Stream> stream) {
  if (!nb::hasattr(array, "__dlpack__")) {
    Invalid("is of type {}, not an array from NumPy, PyTorch or a library with DLPack",
            nb::inst_name(array).c_str());
  }
  if (IsJax(array, /*traced=*/true)) Invalid("is traced by JAX, which cannot see this call");
  const nb::dict options;
  std::optional<cuda::ContextScope> scope;  // It says whose default stream is meant.
  if (const std::optional<int> gpu = stream ? GpuOf(array) : std::nullopt) {
    scope.emplace(cuda::Device::Get(*gpu), *stream);
    // DLPack forbids 0, and has 1 for the same stream.
    options["stream"] = std::max<uintptr_t>(reinterpret_cast<uintptr_t>(*stream), 1);
  }
  try {
    return array.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0), **options);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return array.attr("__dlpack__")(**options);  // The protocol's way to meet an older library.
  }
}

class ForeignLibrary final : public Library {
 public:
  // The capsule stays unconsumed, so it frees the export when the call drops it.
  DLTensor Borrow(nb::handle array, Access access, Loans& loans) const override {
    if (nb::isinstance<GpuArray>(array)) return nb::inst_ptr<GpuArray>(array)->ViewOn(loans.stream);
    // JAX exports in a version of DLPack that cannot say so.
    if (access == Access::kWrite && IsJax(array)) Invalid("is read-only");
    const auto capsule = nb::cast<nb::capsule>(loans.Keep(Export(array, loans.stream)));
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
      return static_cast<DLManagedTensor*>(capsule.data())->dl_tensor;
    }
    const auto* managed =
        static_cast<DLManagedTensorVersioned*>(capsule.data("dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) Invalid("is not in DLPack's version 1");
    constexpr uint64_t kUnwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    if (access == Access::kWrite && (managed->flags & kUnwritable) != 0) Invalid("is read-only");
    return managed->dl_tensor;
  }

  nb::object Allocate(const NewArray& request, DLTensor& view) const override {
    std::unique_ptr<Array> array;
    {
      const nb::gil_scoped_release unlocked;  // The driver may be waiting for another thread.
      array = std::make_unique<Array>(request.dtype, request.shape, request.device);
    }
    view = array->view();
    if (request.is_bool) view.dtype = kDLPackBool;
    if (request.device.device_type == kDLCUDA) {
      return nb::cast(GpuArray(std::move(array), view.dtype));
    }
    const nb::capsule owner(array.release(),
                            [](void* owned) noexcept { delete static_cast<Array*>(owned); });
    return ToDLPackObject(view, owner);
  }
};

}  // namespace

const Library& Foreign() {
  static const ForeignLibrary library;
  return library;
}

}  // namespace kiln::python
