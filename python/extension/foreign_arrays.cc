// The arrays of any other library, through the __dlpack__ protocol.

#include <nanobind/ndarray.h>

#include "arrays.h"
#include "kiln/base/error.h"
#include "kiln/runtime/array.h"

namespace kiln::python {
namespace {

nb::object Export(nb::handle array) {
  if (!nb::hasattr(array, "__dlpack__")) {
    Invalid("is of type {}, not an array from NumPy, PyTorch or a library with DLPack",
            nb::inst_name(array).c_str());
  }
  try {
    return array.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return array.attr("__dlpack__")();  // The protocol's way to meet an older library.
  }
}

class ForeignLibrary final : public Library {
 public:
  // The capsule stays unconsumed, so it frees the export when the call drops it.
  DLTensor Borrow(nb::handle array, Access access, Loans& loans) const override {
    const auto capsule = nb::cast<nb::capsule>(loans.Keep(Export(array)));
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
    auto array = std::make_unique<Array>(request.dtype, request.shape, request.device);
    view = array->view();
    const nb::capsule owner(array.release(),
                            [](void* owned) noexcept { delete static_cast<Array*>(owned); });
    const std::vector<size_t> shape(request.shape.begin(), request.shape.end());
    return nb::cast(nb::ndarray<nb::array_api>(view.data, shape.size(), shape.data(), owner,
                                               nullptr,
                                               {view.dtype.code, view.dtype.bits, view.dtype.lanes},
                                               view.device.device_type, view.device.device_id));
  }
};

}  // namespace

const Library& Foreign() {
  static const ForeignLibrary library;
  return library;
}

}  // namespace kiln::python
