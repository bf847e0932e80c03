// PyTorch's tensors, through its DLPack exchange table. Nothing here links to PyTorch.

#include <sys/mman.h>

#include <algorithm>

#include "arrays.h"
#include "kiln/base/error.h"
#include "kiln/base/rounding.h"

namespace kiln::python {
namespace {

nb::object TupleOf(std::span<const int64_t> values) {
  nb::list list;
  for (const int64_t value : values) list.append(value);
  return nb::tuple(list);
}

void Remember(std::span<const int64_t> shape, OutputMemo& memo) {
  if (memo.sizes && std::ranges::equal(shape, memo.shape)) return;
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    // The product can wrap only for an empty tensor, whose strides mean nothing.
    __builtin_mul_overflow(strides[axis - 1], std::max<int64_t>(shape[axis - 1], 1),
                           &strides[axis - 2]);
  }
  memo = {{shape.begin(), shape.end()}, TupleOf(shape), TupleOf(strides)};
}

// A large tensor is often fresh from the kernel, and faulting it in by small pages takes ten times
// as long as filling it. NumPy gives the same advice for its arrays.
void AdviseHugePages(void* data, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = RoundUp(address, kHugePage);
  madvise(reinterpret_cast<void*>(begin), (address + bytes - begin) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

// One launch's scratch, from PyTorch's caching allocator. It needs no GIL.
struct Scratch {
  const DLPackExchangeAPI& api;
  DLDevice device;
  DLManagedTensorVersioned* tensor = nullptr;

  static void* Allocate(void* context, size_t bytes) {
    auto& [api, device, tensor] = *static_cast<Scratch*>(context);
    const std::array shape{static_cast<int64_t>(bytes)};
    DLTensor prototype = DenseTensor(nullptr, kU8, shape, device);
    std::string why;
    const auto set_error = [](void* why, const char* /*kind*/, const char* message) {
      const std::string_view text = message;
      *static_cast<std::string*>(why) = text.substr(0, text.find('\n'));
    };
    if (api.managed_tensor_allocator(&prototype, &tensor, &why, set_error) != 0) {
      Fail(ErrorCode::kUnavailable, "PyTorch could not give {} bytes of scratch: {}", bytes, why);
    }
    return static_cast<std::byte*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset;
  }

  static void Release(void* context, void* /*memory*/) {
    DLManagedTensorVersioned* tensor = static_cast<Scratch*>(context)->tensor;
    tensor->deleter(tensor);
  }
};

class TorchLibrary final : public Library {
 public:
  explicit TorchLibrary(nb::handle torch)
      : api_(FindApi(torch)),
        torch_(nb::borrow(torch)),
        empty_on_cpu_(Guards().attr("_empty_strided_cpu")),
        empty_on_current_gpu_(Guards().attr("_empty_strided_cuda")),
        increment_version_(torch.attr("_C").attr("_increment_version")),
        // A build without CUDA has no such function, and no tensor on a GPU either.
        current_gpu_(nb::getattr(torch.attr("_C"), "_cuda_getDevice", nb::none())) {
    std::ranges::transform(kPythonDTypeNames, dtypes_.begin(),
                           [&](const char* name) -> nb::object { return torch.attr(name); });
  }

  DLTensor Borrow(nb::handle array, Access access, Loans& loans) const override {
    const DLTensor view = ViewOf(array);
    // A conjugate view, or the imaginary part of one, holds a sign that its memory lacks.
    const bool may_be_lazy =
        view.dtype.code == kDLComplex || (view.dtype.code == kDLFloat && view.dtype.bits >= 16 &&
                                          (view.ndim == 0 || view.strides[view.ndim - 1] != 1));
    if (!may_be_lazy || !(Test(array, is_neg_) || Test(array, is_conj_))) return view;
    if (access == Access::kWrite) Invalid("is a conjugate view, which cannot be written");
    return ViewOf(loans.Keep(array.attr("resolve_conj")().attr("resolve_neg")()));
  }

  // These are the functions that Inductor's code allocates with. Unlike a tensor made through
  // DLPack, the result owns its storage, so resize_() and record_stream() work on it.
  nb::object Allocate(const NewArray& array, DLTensor& view) const override {
    Remember(array.shape, array.memo);
    // Allocating can run Python code, and so another launch that changes the memo.
    const nb::object sizes = array.memo.sizes;
    const nb::object strides = array.memo.strides;
    const nb::handle dtype = dtypes_[static_cast<size_t>(array.dtype)];
    nb::object tensor;
    if (array.device.device_type == kDLCPU) {
      tensor = empty_on_cpu_(sizes, strides, dtype);
    } else if (array.device.device_id == CurrentGpu()) {
      tensor = empty_on_current_gpu_(sizes, strides, dtype);
    } else {
      const nb::object device = torch_.attr("device")("cuda", array.device.device_id);
      tensor = torch_.attr("empty")(sizes, nb::arg("dtype") = dtype, nb::arg("device") = device);
    }
    view = ViewOf(tensor);
    if (array.device.device_type == kDLCPU) {
      AdviseHugePages(view.data, ByteCount(array.dtype, array.shape));
    }
    return tensor;
  }

  int CurrentGpu() const override {
    if (current_gpu_.is_none())
      Fail(ErrorCode::kUnavailable, "this PyTorch was built without CUDA");
    return nb::cast<int>(current_gpu_());
  }

  void Configure(DLDevice gpu, LaunchOptions& options, Loans& loans) const override {
    if (api_.current_work_stream(kDLCUDA, gpu.device_id, &options.stream) != 0) {
      throw nb::python_error();
    }
    auto* scratch = std::pmr::polymorphic_allocator(loans.memory()).new_object<Scratch>(api_, gpu);
    options.allocator = {Scratch::Allocate, Scratch::Release, scratch};
  }

  // Autograd then refuses a backward pass that needs the old values.
  void MarkWritten(nb::handle array) const override { increment_version_(nb::make_tuple(array)); }

 private:
  static const DLPackExchangeAPI& FindApi(nb::handle torch) {
    const nb::object capsule =
        nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
    const auto* api = static_cast<const DLPackExchangeAPI*>(
        capsule.is_none() ? nullptr : nb::cast<nb::capsule>(capsule).data("dlpack_exchange_api"));
    if (api == nullptr || api->header.version.major != DLPACK_MAJOR_VERSION) {
      Fail(ErrorCode::kIncompatible,
           "kiln needs PyTorch 2.10 or later, with DLPack 1, but this is {}",
           nb::str(torch.attr("__version__")).c_str());
    }
    return *api;
  }

  static bool Test(nb::handle array, nb::handle method) {
    return Checked(PyObject_CallMethodObjArgs(array.ptr(), method.ptr(), nullptr)).is(Py_True);
  }

  nb::object Guards() const { return torch_.attr("_C").attr("_dynamo").attr("guards"); }

  DLTensor ViewOf(nb::handle array) const {
    DLTensor view{.device = {kDLCPU}};
    if (api_.dltensor_from_py_object_no_sync(array.ptr(), &view) != 0) {
      const std::string why = nb::str(nb::python_error().value()).c_str();
      Invalid("is not a plain dense tensor: {}", why.substr(0, why.find('\n')));
    }
    return view;
  }

  const DLPackExchangeAPI& api_;
  nb::object torch_;
  nb::object empty_on_cpu_;
  nb::object empty_on_current_gpu_;
  nb::object increment_version_;
  nb::object current_gpu_;
  nb::object is_neg_ = Checked(PyUnicode_InternFromString("is_neg"));
  nb::object is_conj_ = Checked(PyUnicode_InternFromString("is_conj"));
  std::array<nb::object, kTensorDTypeCount> dtypes_;
};

// The GIL guards these. They are never freed, since the interpreter ends before statics do.
PyTypeObject* tensor_type = nullptr;
const TorchLibrary* library = nullptr;

}  // namespace

const Library& Torch() {
  if (library == nullptr) library = new TorchLibrary(nb::module_::import_("torch"));
  return *library;
}

const Library* AsTorch(nb::handle object) {
  if (tensor_type == nullptr) {
    static const auto& name = *new nb::str("torch");
    const nb::handle torch = ImportedModule(name);
    if (!torch || !nb::hasattr(torch, "Tensor")) return nullptr;
    tensor_type = reinterpret_cast<PyTypeObject*>(nb::object(torch.attr("Tensor")).release().ptr());
  }
  return PyObject_TypeCheck(object.ptr(), tensor_type) != 0 ? &Torch() : nullptr;
}

}  // namespace kiln::python
