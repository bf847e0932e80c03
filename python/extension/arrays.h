#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <memory_resource>
#include <optional>
#include <ranges>
#include <vector>

#include "kiln/runtime/kernel.h"

namespace kiln::python {

namespace nb = nanobind;

// What NumPy (with ml_dtypes) and PyTorch both call each DType.
inline constexpr std::array<const char*, kTensorDTypeCount + 1> kPythonDTypeNames = {
    "float64", "float32", "float16",   "bfloat16",   "float8_e4m3fn", "float8_e5m2",
    "int8",    "int16",   "int32",     "int64",      "uint8",         "uint16",
    "uint32",  "uint64",  "complex64", "complex128", "bool"};

inline constexpr DLDataType kDLPackBool{kDLBool, 8, 1};

// A tuple's items. Under the stable ABI, iterating over the tuple itself would allocate.
inline auto ItemsOf(nb::handle tuple) {
  const auto item = [tuple](Py_ssize_t i) -> nb::handle { return PyTuple_GetItem(tuple.ptr(), i); };
  return std::views::iota(Py_ssize_t{0}, PyTuple_Size(tuple.ptr())) | std::views::transform(item);
}

// What Library::Peek gave for an array.
struct Peeked {
  nb::handle array;
  DLTensor view;
};

// Memory and objects that must last until a call returns. A usual call's fit on the stack.
class Loans {
 public:
  Loans() {}  // NOLINT(modernize-use-equals-default): the buffer is not to be zeroed.

  std::pmr::memory_resource* memory() { return &memory_; }
  nb::handle Keep(nb::object object) {
    objects_.push_back(std::move(object));
    return objects_.back();
  }
  std::span<const nb::object> objects() const { return objects_; }

  // The CUDA stream, if any, that will use the arrays. Their libraries order their work before it.
  std::optional<void*> stream;
  // Of the PyTorch tensors that are about to be borrowed, in order. It saves asking twice.
  std::span<const Peeked> peeked;

 private:
  std::array<std::byte, 4096> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::vector<nb::object> objects_{&memory_};
};

enum class Access : uint8_t {
  kInspect,  // Reads, but computes nothing that could need a gradient.
  kRead,
  kWrite,
};

// What a library worked out to make an output, kept for the next output of the same shape.
struct OutputMemo {
  std::vector<int64_t> shape;
  nb::object sizes;
  nb::object strides;
};

struct NewArray {
  DType dtype;
  std::span<const int64_t> shape;
  DLDevice device;
  OutputMemo& memo;
  bool is_bool = false;  // Only for kU8.
};

// A library of arrays. Its functions are called with the GIL held.
class Library {
 public:
  virtual ~Library() = default;

  // Throws kInvalid with the end of a sentence, such as "is read-only".
  virtual DLTensor Borrow(nb::handle array, Access access, Loans& loans) const = 0;
  // A row-major array whose contents start undefined, and its view.
  virtual nb::object Allocate(const NewArray& array, DLTensor& view) const = 0;

  // The dtype, shape and device of an array of the library's own class, if they come cheaply.
  virtual std::optional<DLTensor> Peek(nb::handle /*array*/) const { return std::nullopt; }
  virtual bool NeedsGradient(nb::handle /*array*/) const { return false; }
  // The device for a kernel that has no input to tell.
  virtual int CurrentGpu() const { return 0; }
  // Throws the library's own exception, if it has one.
  virtual void RaiseOutOfMemory(const char* /*message*/) const {}
  // Tells the library that a kernel has overwritten the array.
  virtual void MarkWritten(nb::handle /*array*/) const {}
};

// Each is null unless `object` belongs to that library. Neither imports anything for another's.
const Library* AsTorch(nb::handle object);
const Library* AsNumPy(nb::handle object);

bool IsTorch(const Library* library);
// PyTorch's current stream on a GPU, and its memory for that stream.
void* TorchStream(DLDevice gpu);
Allocator TorchAllocator(DLDevice gpu, Loans& loans);
// Returns a PyTorch tensor that was made with no check, or throws if it leaves its storage.
nb::handle InBounds(nb::handle view);
// Throws if PyTorch is tracing: it would take a kernel's outputs for constants.
void CheckTorchIsNotTracing();
// Gives this thread PyTorch's number of OpenMP threads, if PyTorch is in use. PyTorch itself does
// that only in the thread's first parallel op.
void AdoptTorchThreadCount();

// These import the library.
const Library& Torch();
const Library& NumPy();

// Any other array with __dlpack__. Its outputs are bare DLPack arrays.
const Library& Foreign();

inline const Library& LibraryOf(nb::handle object) {
  if (const Library* torch = AsTorch(object)) return *torch;
  if (const Library* numpy = AsNumPy(object)) return *numpy;
  return Foreign();
}

// The module if the process has imported it, or else an invalid handle.
inline nb::handle ImportedModule(const nb::str& name) {
  return PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
}

// Takes the result of a call to Python's C API.
inline nb::object Checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace kiln::python
