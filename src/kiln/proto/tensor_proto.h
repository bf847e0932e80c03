#pragma once

#include <string>
#include <vector>

#include "kiln/graph/graph.h"
#include "kiln/graph/symbol_table.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/tensor.pb.h"

// The messages that tensor graphs and event kernels share. Readers throw kInvalid.
namespace kiln {

DType FromProto(v1::DType dtype);
v1::DType ToProto(DType dtype);

using ExtentMessages = google::protobuf::RepeatedPtrField<v1::Extent>;
Shape FromProto(const ExtentMessages& messages, size_t symbol_count);
void ToProto(const Shape& shape, ExtentMessages* messages);

TensorType FromProto(const v1::TensorType& message, size_t symbol_count);
void ToProto(const TensorType& type, v1::TensorType* message);

Input FromProto(const v1::Input& message, size_t symbol_count);
void ToProto(const Input& input, v1::Input* message);

// An empty name becomes s0, s1 and so on.
SymbolTable SymbolsFromProto(const google::protobuf::RepeatedPtrField<std::string>& names,
                             const Definitions& definitions = {});

}  // namespace kiln
