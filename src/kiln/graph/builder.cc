#include "kiln/graph/builder.h"

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/context.h"

namespace kiln {

GraphBuilder::GraphBuilder() : assembler_(std::make_unique<GraphAssembler>()) {}
GraphBuilder::GraphBuilder(GraphBuilder&&) noexcept = default;
GraphBuilder& GraphBuilder::operator=(GraphBuilder&&) noexcept = default;
GraphBuilder::~GraphBuilder() = default;

Extent GraphBuilder::Symbol(const std::string& name) { return assembler_->symbols().Declare(name); }

void GraphBuilder::Hint(const std::string& symbol, int64_t size) {
  assembler_->symbols().Hint(Symbol(symbol), size);
}

Extent GraphBuilder::ScalarExtent(int64_t slot) { return assembler_->symbols().Scalar(slot); }

Extent GraphBuilder::Divide(const Extent& dividend, const Extent& divisor) {
  return assembler_->symbols().Divide(dividend, divisor);
}

ops::Value GraphBuilder::Input(const std::string& name, DType dtype,
                               const std::vector<Dimension>& shape) {
  const auto add = [&] {
    CheckName(name);
    TensorType type{dtype == kBool ? kU8 : dtype};
    for (const Dimension& dimension : shape) {
      const auto* symbol = std::get_if<std::string>(&dimension.value);
      type.shape.push_back(symbol ? Symbol(*symbol) : std::get<Extent>(dimension.value));
    }
    return assembler_->AddInput({name, std::move(type)});
  };
  return As(ops::Value(*assembler_, InContext([&] { return "input " + Quote(name); }, add)), dtype);
}

ops::Value GraphBuilder::Const(const Number& value, DType dtype, Shape shape) {
  return ops::Constant(*assembler_, value, dtype, std::move(shape));
}

ops::Value GraphBuilder::RuntimeScalar(int64_t slot, DType dtype) {
  return As(Source(Op::kRuntimeScalar, {.slot = slot, .dtype = dtype == kBool ? kU8 : dtype}),
            dtype);
}

ops::Value GraphBuilder::Iota(Extent length, DType dtype) {
  return Source(Op::kIota, {.length = std::move(length), .dtype = dtype});
}

void GraphBuilder::Output(const std::string& name, ops::Value value) {
  if (&value.graph() != assembler_.get()) Invalid("output {} is of another graph", Quote(name));
  outputs_.push_back(assembler_->Named(value.id(), name));
}

Graph GraphBuilder::Build() const { return GraphAssembler(*assembler_).Finish(outputs_); }

ops::Value GraphBuilder::Source(Op op, const AttributeSpec& spec) {
  return {*assembler_,
          InContext([&] { return NameOf(op); }, [&] { return assembler_->AddNode(op, {}, spec); })};
}

}  // namespace kiln
