#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/graph/event/event_kernel.h"
#include "kiln/graph/graph.h"

namespace kiln {

// What kiln compiles. Every function here throws kInvalid for bad input.
using Program = std::variant<Graph, EventKernel>;

// Reads a tensor graph, with plain or wire-form nodes, or an event kernel.
Program ParseJson(std::string_view text);

// Reads a KGRM region. Its inputs are named in0, in1 and so on, and its output out0.
Graph ParseRegion(std::string_view bytes, std::span<const TensorType> input_types);

// Gives the type of a region's input from its name, or throws.
using InputTypeLookup = std::function<TensorType(const std::string& name)>;

// Reads a region if `path` ends in .kgrm, else JSON. Errors begin with the path.
Program ReadProgramFile(const std::string& path, const InputTypeLookup& region_input_type = {});

// JSON that ParseJson reads back to a program with the same hash, strides apart.
std::string ToJson(const Program& program);

// The one spelling shared by all programs that differ only in names, order, unused or repeated
// nodes and the like. Inputs and outputs keep their positions; take their names from the original.
Program Canonicalize(const Program& program);

using Digest = std::array<uint8_t, 32>;
Digest Sha256(std::string_view bytes);
std::string ToHex(const Digest& digest);

// The SHA-256 of a program that Canonicalize returned, strides included. It is the same on every
// machine.
Digest HashCanonical(const Program& canonical);
inline Digest Hash(const Program& program) { return HashCanonical(Canonicalize(program)); }

// Specialises a program to one shape for each input. Only the symbols of launch scalars and
// strides stay.
Program BindSymbols(const Program& program, std::span<const std::vector<int64_t>> input_shapes);

// Says how each input is laid out: one stride for each axis, in elements, as extents over the
// program's own symbols (so set them before Canonicalize). An empty entry means row-major.
Program WithStrides(Program program, std::span<const Shape> input_strides);

// A new symbol for WithStrides, so that one kernel serves any positive stride. A launch binds it
// from a stride that is a fixed multiple of it. The multiple tells the compiler of alignment.
Extent AddStrideSymbol(Program& program);

struct ProgramSignature {
  struct Tensor {
    std::string name;
    TensorType type;
  };
  std::vector<std::string> symbols;  // Names, by SymbolId.
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  uint32_t scalar_count = 0;
};
ProgramSignature SignatureOf(const Program& program);

}  // namespace kiln
