#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kiln/graph/expression.h"
#include "kiln/graph/graph.h"

namespace kiln {

// Builds a tensor graph from expressions:
//
//   GraphBuilder g;
//   auto x = g.Input("x", kBF16, {"rows", 4096});
//   g.Output("y", x * Rsqrt(Mean(x * x, -1, kKeepDim) + 1e-6));
//   Graph graph = g.Build();
//
// The call that breaks a rule throws kInvalid, and the builder can still be used after it.
class GraphBuilder {
 public:
  // An input's extent: a number, a symbol's name, or an expression in symbols.
  struct Dimension {
    Dimension(std::integral auto size) : value(Extent(size)) {}
    Dimension(Extent extent) : value(std::move(extent)) {}
    Dimension(const char* symbol) : value(std::string(symbol)) {}
    Dimension(std::string symbol) : value(std::move(symbol)) {}

    std::variant<Extent, std::string> value;
  };

  GraphBuilder();
  GraphBuilder(GraphBuilder&&) noexcept;
  GraphBuilder& operator=(GraphBuilder&&) noexcept;
  ~GraphBuilder();

  // A symbol, for use in extents. Some input's shape must have it bare by the time of Build().
  Extent Symbol(const std::string& name);
  // Says what size the symbol usually has. Launches near that size get kernels tuned for it.
  void Hint(const std::string& symbol, int64_t size);
  // Extents that are not polynomials: a launch scalar, and a quotient that is rounded down.
  Extent ScalarExtent(int64_t slot);
  Extent Divide(const Extent& dividend, const Extent& divisor);
  ops::Value Input(const std::string& name, DType dtype, const std::vector<Dimension>& shape);
  ops::Value Const(const Number& value, DType dtype, Shape shape = {});
  ops::Value RuntimeScalar(int64_t slot, DType dtype);
  ops::Value Iota(Extent length, DType dtype = kI64);

  void Output(const std::string& name, ops::Value value);
  Graph Build() const;

 private:
  ops::Value Source(Op op, const AttributeSpec& spec);

  std::unique_ptr<GraphAssembler> assembler_;
  std::vector<ValueId> outputs_;
};

}  // namespace kiln
