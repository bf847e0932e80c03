#include "kiln/cli/example_layout.h"

#include <algorithm>
#include <optional>

#include "kiln/base/error.h"
#include "kiln/runtime/tensor.h"

namespace kiln::cli {
namespace {

// A row that holds up to this many views side by side, as after splitting a fused projection.
constexpr int64_t kMostChunks = 4;
// The widest access that needs alignment.
constexpr int64_t kAlignedBytes = 16;

void CheckExamples(const ProgramSignature& signature, std::span<const Example> examples) {
  if (examples.size() != signature.inputs.size()) {
    Invalid("the graph has {} inputs, but got {} examples", signature.inputs.size(),
            examples.size());
  }
  for (size_t i = 0; i < examples.size(); ++i) {
    const auto& [name, type] = signature.inputs[i];
    if (examples[i].dtype == type.dtype && examples[i].shape.size() == type.shape.size()) continue;
    Invalid("input {} is {} {}, but its example is {} {}", Quote(name), NameOf(type.dtype),
            ToString(type.shape, signature.symbols), NameOf(examples[i].dtype),
            ListToString(examples[i].shape));
  }
}

// Strides that equal the example's at its own extents. An axis that steps over a whole inner axis
// is taken to do so at any extent, so a transposed or split tensor needs one kernel for all sizes.
Shape GeneralStrides(const Shape& shape, const Example& example, Program& program) {
  const auto& [dtype, extents, strides, varying] = example;
  DLTensor view = DenseTensor(nullptr, dtype, extents);
  view.strides = const_cast<int64_t*>(strides.data());
  if (strides.empty() || IsRowMajor(view)) return {};

  std::vector<size_t> axes;  // Those whose stride matters, innermost first.
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (extents[axis] != 1) axes.push_back(axis);
  }
  std::ranges::stable_sort(axes, {}, [&](size_t axis) { return example.strides[axis]; });
  Shape general = DenseStrides(shape);
  std::optional<size_t> inner;
  for (const size_t axis : axes) {
    general[axis] = strides[axis];
    if (strides[axis] <= 0) continue;
    const bool varies = axis < varying.size() && varying[axis];
    const int64_t span = inner ? strides[*inner] * extents[*inner] : 0;
    const int64_t chunks = span > 0 && strides[axis] % span == 0 ? strides[axis] / span : 0;
    if (chunks > 0 && chunks <= (varies ? 1 : kMostChunks)) {
      general[axis] = general[*inner] * shape[*inner] * chunks;
    } else if (varies && strides[axis] > 1) {
      // Aligned rows keep a kernel of their own, with wide accesses.
      const int64_t aligned = kAlignedBytes / SizeOf(dtype);
      general[axis] = AddStrideSymbol(program) * (strides[axis] % aligned == 0 ? aligned : 1);
    }
    inner = axis;
  }
  return general;
}

}  // namespace

Program FitToExamples(const Program& program, std::span<const Example> examples, bool bind) {
  CheckExamples(SignatureOf(program), examples);
  std::vector<std::vector<int64_t>> shapes;
  for (const Example& example : examples) shapes.push_back(example.shape);
  Program fitted = bind ? BindSymbols(program, shapes) : program;

  std::vector<Shape> strides;
  for (const auto& input : SignatureOf(fitted).inputs) {
    strides.push_back(GeneralStrides(input.type.shape, examples[strides.size()], fitted));
  }
  if (std::ranges::all_of(strides, &Shape::empty)) return fitted;
  return WithStrides(std::move(fitted), strides);
}

}  // namespace kiln::cli
