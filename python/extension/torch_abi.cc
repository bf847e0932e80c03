#include "torch_abi.h"

#include <dlfcn.h>

#include <algorithm>

#include "kiln/base/error.h"

namespace kiln::python::torch_abi {
namespace {

[[noreturn]] void Refuse(nb::handle torch, std::string_view what) {
  Fail(ErrorCode::kIncompatible, "kiln needs PyTorch 2.10 or later, but {} lacks {}",
       nb::str(torch.attr("__version__")).c_str(), what);
}

void* ImplOf(nb::handle object) {
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(object.attr("_cdata")));
}

Functions Find(nb::handle torch) {
  // The search goes on into the libraries that this one needs.
  const nb::str path(torch.attr("_C").attr("__file__"));
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const auto bind = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) Refuse(torch, name);
  };
  Functions functions{};
  bind(functions.grad_is_enabled, "aoti_torch_grad_mode_is_enabled");
  functions.jit_tracer = reinterpret_cast<decltype(functions.jit_tracer)>(
      dlsym(library, "_ZN5torch3jit6tracer15getTracingStateEv"));
  bind(functions.dispatch_mode_count, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv");
  bind(functions.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv");
  bind(functions.tangent, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE");
  bind(functions.is_neg, "_ZN2at6native6is_negERKNS_6TensorE");
  bind(functions.is_conj, "_ZN2at6native7is_conjERKNS_6TensorE");
  bind(functions.is_zero, "_ZN2at6native14_is_zerotensorERKNS_6TensorE");
  bind(functions.is_inference, "_ZN2at6native12is_inferenceERKNS_6TensorE");
  bind(functions.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
  bind(functions.data, "aoti_torch_get_data_ptr");
  bind(functions.is_defined, "aoti_torch_is_defined");
  bind(functions.storage_bytes, "aoti_torch_get_storage_size");
  bind(functions.storage_offset, "aoti_torch_get_storage_offset");
  bind(functions.engine, "_ZN2at16CPUGeneratorImpl6engineEv");
  bind(functions.set_engine, "_ZN2at16CPUGeneratorImpl10set_engineENS_14mt19937_engineE");
  return functions;
}

void CheckLayouts(nb::handle torch) {
  const nb::object generator = torch.attr("Generator")();
  const nb::object tensor = generator.attr("get_state")();  // No mode can make this one fake.
  if (TensorOf(tensor).impl != ImplOf(tensor)) Refuse(torch, "the usual layout of a tensor");
  // A mutex that nobody holds is all zeros, and its neighbours are not.
  const auto* mutex = reinterpret_cast<const char*>(&GeneratorOf(generator).mutex);
  if (std::count(mutex, mutex + sizeof(std::mutex), 0) != sizeof(std::mutex)) {
    Refuse(torch, "the usual layout of a generator");
  }
}

}  // namespace

Generator& GeneratorOf(nb::handle generator) { return *static_cast<Generator*>(ImplOf(generator)); }

const Functions& Functions::Get() {
  // The GIL guards it. A guard of C++'s could deadlock with that, since Python code runs here.
  static const Functions* functions = nullptr;
  if (functions == nullptr) {
    const nb::module_ torch = nb::module_::import_("torch");
    const Functions found = Find(torch);
    CheckLayouts(torch);
    functions = new Functions(found);
  }
  return *functions;
}

}  // namespace kiln::python::torch_abi
