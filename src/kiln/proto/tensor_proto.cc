#include "kiln/proto/tensor_proto.h"

#include "kiln/base/error.h"

namespace kiln {

DType FromProto(v1::DType dtype) {
  const int code = dtype;
  if (code < 1 || code > kTensorDTypeCount) Invalid("{} is not the code of a dtype", code);
  return static_cast<DType>(code - 1);
}

v1::DType ToProto(DType dtype) { return static_cast<v1::DType>(static_cast<int>(dtype) + 1); }

Extent FromProto(const v1::Extent& message, size_t symbol_count) {
  Shape terms = {Extent(0) + message.constant()};
  for (const v1::Extent::Term& term : message.terms()) {
    Extent& product = terms.emplace_back(Extent(0) + term.coefficient());
    for (const uint32_t symbol : term.symbols()) {
      if (symbol >= symbol_count)
        Invalid("symbol {} is not among the {} listed", symbol, symbol_count);
      product *= Extent::Symbol(symbol);
    }
  }
  return FoldInPairs(std::move(terms), std::plus());
}

void ToProto(const Extent& extent, v1::Extent* message) {
  message->set_constant(extent.constant());
  for (const Extent::Term& term : extent.terms()) {
    v1::Extent::Term* added = message->add_terms();
    added->set_coefficient(term.coefficient);
    added->mutable_symbols()->Assign(term.symbols.begin(), term.symbols.end());
  }
}

Shape FromProto(const ExtentMessages& messages, size_t symbol_count) {
  Shape shape;
  for (const v1::Extent& extent : messages) shape.push_back(FromProto(extent, symbol_count));
  return shape;
}

void ToProto(const Shape& shape, ExtentMessages* messages) {
  for (const Extent& extent : shape) ToProto(extent, messages->Add());
}

TensorType FromProto(const v1::TensorType& message, size_t symbol_count) {
  return {FromProto(message.dtype()), FromProto(message.shape(), symbol_count)};
}

void ToProto(const TensorType& type, v1::TensorType* message) {
  message->set_dtype(ToProto(type.dtype));
  ToProto(type.shape, message->mutable_shape());
}

Input FromProto(const v1::Input& message, size_t symbol_count) {
  return {message.name(), FromProto(message.type(), symbol_count),
          FromProto(message.strides(), symbol_count)};
}

void ToProto(const Input& input, v1::Input* message) {
  message->set_name(input.name);
  ToProto(input.type, message->mutable_type());
  ToProto(input.strides, message->mutable_strides());
}

SymbolTable SymbolsFromProto(const google::protobuf::RepeatedPtrField<std::string>& names,
                             const Definitions& definitions) {
  std::vector<std::string> filled;
  for (const std::string& name : names) {
    filled.push_back(name.empty() ? Format("s{}", filled.size()) : name);
  }
  return {filled, definitions};
}

}  // namespace kiln
