#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <mutex>

// All that the extension assumes of PyTorch's C++ side. It finds these functions by name in the
// loaded library, since asking through Python would double the cost of a small call.
namespace kiln::python::torch_abi {

namespace nb = nanobind;

// An at::Tensor.
struct Tensor {
  void* impl;
};

// The at::Tensor inside a torch.Tensor.
inline const Tensor& TensorOf(nb::handle tensor) {
  return *reinterpret_cast<const Tensor*>(tensor.ptr() + 1);
}

// The start of an at::CPUGeneratorImpl. Every draw holds the mutex.
struct Generator {
  void* vtable;
  uint64_t reference_counts;
  std::mutex mutex;
};

Generator& GeneratorOf(nb::handle generator);

// An at::mt19937: the state of the Mersenne Twister MT19937.
struct Engine {
  static constexpr size_t kWords = 624;

  uint64_t seed;
  int32_t left;  // One more than the words that are unused.
  bool is_seeded;
  uint32_t next;
  std::array<uint32_t, kWords> words;
};

struct Functions {
  // Imports PyTorch, and throws kIncompatible unless it is as this file says. It needs the GIL.
  static const Functions& Get();

  bool (*grad_is_enabled)();
  void* const& (*jit_tracer)();  // Gives a shared_ptr. Null once PyTorch drops TorchScript.
  int64_t (*dispatch_mode_count)();
  bool (*requires_grad)(void* impl);
  const Tensor& (*tangent)(void* impl, uint64_t level, const Tensor& self);
  bool (*is_neg)(const Tensor&);
  bool (*is_conj)(const Tensor&);
  bool (*is_zero)(const Tensor&);
  bool (*is_inference)(const Tensor&);
  void (*bump_version)(const Tensor&);  // It throws for an inference tensor.
  // These four give 0 on success.
  int32_t (*data)(const Tensor&, void** result);
  int32_t (*is_defined)(const Tensor&, bool* result);
  int32_t (*storage_bytes)(const Tensor&, int64_t* result);
  int32_t (*storage_offset)(const Tensor&, int64_t* result);
  Engine (*engine)(Generator&);
  void (*set_engine)(Generator&, Engine);
};

}  // namespace kiln::python::torch_abi
