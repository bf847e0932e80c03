#include "kiln/proto/convert.h"

#include "kiln/base/error.h"
#include "kiln/graph/wire/region.h"
#include "kiln/proto/event_proto.h"
#include "kiln/proto/graph_proto.h"
#include "kiln/proto/tensor_proto.h"

namespace kiln {
namespace {

Graph ReadRegion(const v1::Region& region) {
  const SymbolTable symbols = SymbolsFromProto(region.symbols());
  std::vector<TensorType> types;
  for (const v1::TensorType& type : region.inputs())
    types.push_back(FromProto(type, symbols.names().size()));
  return DecodeRegion(region.kgrm(), types, symbols.names());
}

}  // namespace

Program FromProto(const v1::Program& message) {
  if (message.has_graph()) return FromProto(message.graph());
  if (message.has_event_kernel()) return FromProto(message.event_kernel());
  if (message.has_region()) return ReadRegion(message.region());
  if (message.has_json()) return ParseJson(message.json());
  Invalid("the program is empty, or in a form that this version of kiln does not know");
}

void ToProto(const Program& program, v1::Program* message) {
  message->Clear();
  if (const auto* graph = std::get_if<Graph>(&program))
    return ToProto(*graph, message->mutable_graph());
  ToProto(std::get<EventKernel>(program), message->mutable_event_kernel());
}

}  // namespace kiln
