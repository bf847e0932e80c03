// PyTorch's tensors, through its DLPack exchange table. Nothing here links to PyTorch.

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "arrays.h"
#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/runtime/memory.h"
#include "torch_abi.h"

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
      if (why.find("out of memory") != std::string::npos) throw OutOfMemory(why);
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
        abi_(torch_abi::Functions::Get()),
        torch_(nb::borrow(torch)),
        tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        empty_on_cpu_(Guards().attr("_empty_strided_cpu")),
        empty_on_current_gpu_(Guards().attr("_empty_strided_cuda")),
        // A build without CUDA has no such function, and no tensor on a GPU either.
        current_gpu_(nb::getattr(torch.attr("_C"), "_cuda_getDevice", nb::none())) {
    std::ranges::transform(kPythonDTypeNames, dtypes_.begin(),
                           [&](const char* name) -> nb::object { return torch.attr(name); });
  }

  DLTensor Borrow(nb::handle array, Access access, Loans& loans) const override {
    if (!IsPlain(array)) CheckSubclass(array);
    const bool is_peeked = !loans.peeked.empty() && loans.peeked.front().array.is(array);
    const DLTensor view = is_peeked ? loans.peeked.front().view : ViewOf(array);
    if (is_peeked) loans.peeked = loans.peeked.subspan(1);
    const torch_abi::Tensor& tensor = torch_abi::TensorOf(array);
    if (access != Access::kInspect) CheckNeedsNoGradient(array);
    // A zero tensor has no memory, and these views hold a sign that their memory lacks.
    const bool is_zero = abi_.is_zero(tensor);
    if (!is_zero) CheckStorage(tensor, view);
    if (!is_zero && !abi_.is_neg(tensor) && !abi_.is_conj(tensor)) return view;
    if (access == Access::kWrite) {
      Invalid("is a {}, which cannot be written",
              is_zero ? "zero tensor" : "negated or conjugate view");
    }
    return ViewOf(loans.Keep(array.attr("clone")()));
  }

  // These are the functions that Inductor's code allocates with. Unlike a tensor made through
  // DLPack, the result owns its storage, so resize_() and record_stream() work on it.
  nb::object Allocate(const NewArray& array, DLTensor& view) const override {
    Remember(array.shape, array.memo);
    // Allocating can run Python code, and so another launch that changes the memo.
    const nb::object sizes = array.memo.sizes;
    const nb::object strides = array.memo.strides;
    const nb::handle dtype = dtypes_[static_cast<size_t>(array.is_bool ? kBool : array.dtype)];
    nb::object tensor;
    if (array.device.device_type == kDLCPU) {
      tensor = empty_on_cpu_(sizes, strides, dtype);
    } else if (array.device.device_id == CurrentGpu()) {
      tensor = empty_on_current_gpu_(sizes, strides, dtype);
    } else {
      const nb::object device = torch_.attr("device")("cuda", array.device.device_id);
      tensor = torch_.attr("empty")(sizes, nb::arg("dtype") = dtype, nb::arg("device") = device);
    }
    view = DenseTensor(nullptr, array.dtype, array.shape, array.device);
    KILN_CHECK(abi_.data(torch_abi::TensorOf(tensor), &view.data) == 0);
    if (array.device.device_type == kDLCPU) {
      AdviseHugePages(view.data, ByteCount(array.dtype, array.shape));
    }
    return tensor;
  }

  std::optional<DLTensor> Peek(nb::handle array) const override {
    if (!IsPlain(array)) return std::nullopt;
    DLTensor view{.device = {kDLCPU}};
    if (api_.dltensor_from_py_object_no_sync(array.ptr(), &view) == 0) return view;
    PyErr_Clear();
    return std::nullopt;
  }

  bool NeedsGradient(nb::handle array) const override {
    return abi_.requires_grad(torch_abi::TensorOf(array).impl) && abi_.grad_is_enabled();
  }

  int CurrentGpu() const override {
    if (current_gpu_.is_none())
      Fail(ErrorCode::kUnavailable, "this PyTorch was built without CUDA");
    return nb::cast<int>(current_gpu_());
  }

  const DLPackExchangeAPI& api() const { return api_; }

  void CheckBounds(nb::handle array) const {
    CheckStorage(torch_abi::TensorOf(array), ViewOf(array));
  }

  void RaiseOutOfMemory(const char* message) const override {
    PyErr_SetString(torch_.attr("OutOfMemoryError").ptr(), message);
    throw nb::python_error();
  }

  // Autograd then refuses a backward pass that needs the old values.
  void MarkWritten(nb::handle array) const override {
    const torch_abi::Tensor& tensor = torch_abi::TensorOf(array);
    if (!abi_.is_inference(tensor)) abi_.bump_version(tensor);
  }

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

  bool IsPlain(nb::handle array) const {
    return array.type().is(tensor_type_) || array.type().is(parameter_type_);
  }

  // Such a tensor, be it fake, distributed or masked, has a meaning that only its class knows.
  void CheckSubclass(nb::handle array) const {
    const char* hook = "__torch_dispatch__";
    if (array.type().attr(hook).is(tensor_type_.attr(hook))) return;
    Invalid("is a {}, which defines its own ops: pass the plain tensor that it stands for",
            nb::inst_name(array).c_str());
  }

  void CheckNeedsNoGradient(nb::handle array) const {
    const torch_abi::Tensor& tensor = torch_abi::TensorOf(array);
    if (NeedsGradient(array)) {
      Invalid(
          "needs a gradient, which the call would drop: detach() it, or call under torch.no_grad() "
          "or in a torch.autograd.Function");
    }
    bool is_dual = false;
    abi_.is_defined(abi_.tangent(tensor.impl, 0, tensor), &is_dual);
    if (is_dual) Invalid("has a forward-mode tangent, which the call would drop: detach() it");
  }

  // A storage can shrink or be freed under its tensors, as FSDP's are between uses.
  void CheckStorage(const torch_abi::Tensor& tensor, const DLTensor& view) const {
    const std::span<const int64_t> shape(view.shape, view.ndim);
    if (std::ranges::find(shape, 0) != shape.end()) return;
    int64_t bytes = 0;
    int64_t offset = 0;
    if (abi_.storage_bytes(tensor, &bytes) != 0 || abi_.storage_offset(tensor, &offset) != 0) {
      Invalid("has no storage");
    }
    const int64_t item = view.dtype.bits * view.dtype.lanes / 8;
    int64_t needed = offset;
    bool is_wild = offset < 0;
    for (int axis = 0; axis < view.ndim; ++axis) {
      int64_t reach = 0;
      is_wild |= shape[axis] < 0 ||
                 __builtin_mul_overflow(shape[axis] - 1, view.strides[axis], &reach) || reach < 0 ||
                 __builtin_add_overflow(needed, reach, &needed);
    }
    if (is_wild || __builtin_mul_overflow(needed, item, &needed) ||
        __builtin_add_overflow(needed, item, &needed)) {
      Invalid("lies outside its storage");
    }
    if (needed > bytes) {
      Invalid("needs {} bytes, but its storage has been freed or cut to {}", needed, bytes);
    }
    const uint64_t address = reinterpret_cast<uint64_t>(view.data) + view.byte_offset;
    if (address == 0 || std::cmp_equal(address, offset * item)) Invalid("has no data");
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
  const torch_abi::Functions& abi_;
  nb::object torch_;
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object empty_on_cpu_;
  nb::object empty_on_current_gpu_;
  nb::object current_gpu_;
  std::array<nb::object, kPythonDTypeNames.size()> dtypes_;
};

// The GIL guards these. They are never freed, since the interpreter ends before statics do.
PyTypeObject* tensor_type = nullptr;
const TorchLibrary* library = nullptr;

}  // namespace

const Library& Torch() {
  if (library == nullptr) library = new TorchLibrary(nb::module_::import_("torch"));
  return *library;
}

bool IsTorch(const Library* other) { return other != nullptr && other == library; }

void* TorchStream(DLDevice gpu) {
  void* stream = nullptr;
  if (library->api().current_work_stream(kDLCUDA, gpu.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

Allocator TorchAllocator(DLDevice gpu, Loans& loans) {
  std::pmr::polymorphic_allocator memory(loans.memory());
  return {Scratch::Allocate, Scratch::Release, memory.new_object<Scratch>(library->api(), gpu)};
}

nb::handle InBounds(nb::handle view) {
  try {
    if (AsTorch(view) == nullptr) Invalid("is not a tensor");
    library->CheckBounds(view);
  } catch (const Error& error) {
    Invalid("a view {}", error.what());
  }
  return view;
}

void CheckTorchIsNotTracing() {
  const torch_abi::Functions& abi = torch_abi::Functions::Get();
  const auto makes_fx = [] {
    const nb::module_ proxies = nb::module_::import_("torch.fx.experimental.proxy_tensor");
    return !proxies.attr("get_proxy_mode")().is_none();
  };
  const bool makes_script = abi.jit_tracer != nullptr && abi.jit_tracer() != nullptr;
  if (makes_script || (abi.dispatch_mode_count() > 0 && makes_fx())) {
    Invalid("PyTorch is tracing, and cannot see this call: make it in a torch.library.custom_op");
  }
}

void AdoptTorchThreadCount() {
  thread_local bool adopted = false;
  if (adopted || tensor_type == nullptr) return;
  nb::module_::import_("torch").attr("get_num_threads")();
  adopted = true;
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
