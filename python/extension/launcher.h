#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arrays.h"

namespace kiln::python {

// Borrowed arrays, and the libraries that they come from.
struct Operands {
  explicit Operands(Loans& loans) : views(loans.memory()) {}

  std::pmr::vector<DLTensor> views;
  const Library* library = nullptr;  // Whose arrays the outputs will be.
  nb::handle foreign;                // The first array that is neither PyTorch's nor NumPy's.
};

// `role` and `names` are for messages.
Operands Borrow(const nb::tuple& arrays, Access access, const char* role,
                const std::vector<std::string>& names, Loans& loans);

struct LaunchKeywords {
  nb::handle scalars = Py_None;
  nb::handle out = Py_None;
  nb::handle stream = Py_None;
  std::span<const Peeked> peeked;
};

// The native half of kiln.Kernel: a program's kernels, one for each layout of inputs that it has
// met. The GIL guards it.
class Launcher {
 public:
  Launcher(std::string_view artifact, TensorNames names);

  // `self` is the kiln.Kernel, which compiles for a new layout. A call that a framework must see,
  // to differentiate or to trace it, is handed over to that as well.
  nb::tuple Launch(nb::handle self, const nb::tuple& tensors, const LaunchKeywords& keywords);
  // Refuses such a call.
  nb::tuple LaunchDirectly(nb::handle self, const nb::tuple& tensors,
                           const LaunchKeywords& keywords);
  // Gives these u8 outputs the dtype bool.
  void MarkBools(const std::vector<size_t>& outputs);
  void Check() const;
  // See Kernel::AssertFaults. It holds for every layout.
  void AssertFaults(const std::string& label);

  const Kernel& kernel() const { return *kernels_.front(); }

 private:
  std::shared_ptr<Kernel> Load(std::string_view artifact) const;
  // Leaves `call` bound to the kernel that it returns.
  std::shared_ptr<const Kernel> Select(nb::handle self, const nb::tuple& tensors,
                                       std::span<const DLTensor> inputs,
                                       std::span<const Number> scalars, std::optional<Call>& call);
  nb::tuple Adopt(const nb::tuple& results, nb::handle like) const;
  nb::tuple AllocateOutputs(const Call& call, const Library& library, DLDevice device,
                            Operands& outputs);

  TensorNames names_;
  std::optional<std::string> label_;
  std::vector<std::shared_ptr<Kernel>> kernels_;  // The last used comes first.
  std::vector<OutputMemo> memos_;
  std::vector<bool> is_bool_ = std::vector<bool>(memos_.size());
};

}  // namespace kiln::python
