// NumPy's arrays, through its C API: its DLPack export is slower and refuses ml_dtypes.

#include "arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/runtime/memory.h"

namespace kiln::python {
namespace {

bool IsFromMlDtypes(DType dtype) { return IsNarrow(dtype) && dtype != kF16; }

// A mask or a unit, say, is no part of the memory that a kernel sees.
void CheckSubclass(nb::handle array) {
  const nb::handle base = reinterpret_cast<PyObject*>(&PyArray_Type);
  const auto overrides = [&](const char* method) {
    return !array.type().attr(method).is(base.attr(method));
  };
  const nb::handle masked = ImportedModule(nb::str("numpy.ma"));
  if (overrides("__array_ufunc__") || overrides("__array_function__") ||
      (masked && nb::isinstance(array, masked.attr("MaskedArray")))) {
    Invalid("is a {}, which means more than its elements: pass a plain array",
            nb::inst_name(array).c_str());
  }
}

class NumPyLibrary final : public Library {
 public:
  DLTensor Borrow(nb::handle object, Access access, Loans& loans) const override {
    if (!PyArray_Check(object.ptr())) {
      if (access == Access::kWrite) Invalid("is a NumPy scalar, which cannot be written");
      object = loans.Keep(Checked(PyArray_FromScalar(object.ptr(), nullptr)));
    }
    if (!PyArray_CheckExact(object.ptr())) CheckSubclass(object);
    auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
    const std::optional<DType> known = FindDType(PyArray_DESCR(array));
    if (!known) {
      Invalid("has dtype {}, which kiln lacks", Quote(NameOf(PyArray_DESCR(array)).c_str()));
    }
    const DType dtype = *known;
    if (access == Access::kWrite && !PyArray_ISWRITEABLE(array)) Invalid("is read-only");

    const size_t rank = PyArray_NDIM(array);
    DLTensor view = DenseTensor(PyArray_DATA(array), dtype, {PyArray_DIMS(array), rank});
    if (PyArray_ISCARRAY_RO(array)) return view;

    const std::span<const int64_t> byte_strides(PyArray_STRIDES(array), rank);
    const auto is_odd = [&](int64_t stride) { return stride < 0 || stride % SizeOf(dtype) != 0; };
    if (PyArray_ISBYTESWAPPED(array) || std::ranges::any_of(byte_strides, is_odd)) {
      if (access == Access::kWrite) Invalid("is not row-major in this machine's byte order");
      const nb::object copy = object.attr("astype")(DescriptorOf(dtype), nb::arg("order") = "C");
      return Borrow(loans.Keep(copy), access, loans);
    }
    view.strides = std::pmr::polymorphic_allocator<int64_t>(loans.memory()).allocate(rank);
    std::ranges::transform(byte_strides, view.strides,
                           [&](int64_t stride) { return stride / SizeOf(dtype); });
    return view;
  }

  std::optional<DLTensor> Peek(nb::handle object) const override {
    if (!PyArray_CheckExact(object.ptr())) return std::nullopt;
    auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
    const std::optional<DType> dtype = FindDType(PyArray_DESCR(array));
    if (!dtype) return std::nullopt;
    const size_t rank = PyArray_NDIM(array);
    DLTensor view = DenseTensor(nullptr, *dtype, {PyArray_DIMS(array), rank});
    if (PyArray_TYPE(array) == NPY_BOOL) view.dtype = kDLPackBool;
    return view;
  }

  // With memory of our own, since NumPy's is aligned too loosely for vector stores.
  nb::object Allocate(const NewArray& array, DLTensor& view) const override {
    const size_t size = ByteCount(array.dtype, array.shape);
    // For a small array, aligned_alloc would take a sixth of the call.
    HostMemory memory(size < kPageBytes ? static_cast<std::byte*>(std::malloc(size + kLineBytes))
                                        : nullptr);
    if (!memory) memory = AllocateHostMemory(size);
    nb::capsule owner(memory.get(), [](void* bytes) noexcept {
      FreeHostMemory()(static_cast<std::byte*>(bytes));
    });
    auto* data =
        reinterpret_cast<void*>(RoundUp(reinterpret_cast<uintptr_t>(memory.release()), kLineBytes));
    auto* descriptor = reinterpret_cast<PyArray_Descr*>(
        DescriptorOf(array.is_bool ? kBool : array.dtype).inc_ref().ptr());
    nb::object result = Checked(
        PyArray_NewFromDescr(&PyArray_Type, descriptor, static_cast<int>(array.shape.size()),
                             array.shape.data(), nullptr, data, NPY_ARRAY_CARRAY, nullptr));
    if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(result.ptr()),
                              owner.release().ptr()) != 0) {
      throw nb::python_error();
    }
    view = DenseTensor(data, array.dtype, array.shape);
    return result;
  }

 private:
  nb::handle DescriptorOf(DType dtype) const {
    const auto index = static_cast<size_t>(dtype);
    if (!descriptors_[index]) {
      if (IsFromMlDtypes(dtype)) nb::module_::import_("ml_dtypes");  // It registers the names.
      descriptors_[index] = nb::module_::import_("numpy").attr("dtype")(kPythonDTypeNames[index]);
    }
    return descriptors_[index];
  }

  static nb::str NameOf(PyArray_Descr* descriptor) {
    return nb::str(nb::handle(reinterpret_cast<PyObject*>(descriptor)).attr("name"));
  }

  std::optional<DType> FindDType(PyArray_Descr* descriptor) const {
    // NumPy numbers its own types from 0, and those of other packages from 256.
    const auto number = static_cast<size_t>(descriptor->type_num);
    if (number < dtypes_.size() && dtypes_[number]) return dtypes_[number];
    const nb::str text = NameOf(descriptor);
    const std::string_view name = text.c_str();
    const auto* found = std::ranges::find(kPythonDTypeNames, name == "bool" ? "uint8" : name);
    if (found == kPythonDTypeNames.end()) return std::nullopt;
    const auto dtype = static_cast<DType>(found - kPythonDTypeNames.begin());
    if (number < dtypes_.size()) dtypes_[number] = dtype;
    return dtype;
  }

  mutable std::array<nb::object, kPythonDTypeNames.size()> descriptors_;
  mutable std::array<std::optional<DType>, 2 * NPY_USERDEF> dtypes_;
};

// The GIL guards it. It is never freed, since the interpreter ends before statics do.
const NumPyLibrary* library = nullptr;

}  // namespace

const Library& NumPy() {
  if (library == nullptr) {
    if (_import_array() < 0) throw nb::python_error();
    library = new NumPyLibrary;
  }
  return *library;
}

const Library* AsNumPy(nb::handle object) {
  if (library == nullptr && !ImportedModule(nb::str("numpy"))) return nullptr;
  const Library& numpy = NumPy();
  const bool owns = PyArray_Check(object.ptr()) || PyArray_IsScalar(object.ptr(), Generic);
  return owns ? &numpy : nullptr;
}

}  // namespace kiln::python
