#pragma once

#include <string_view>
#include <vector>

namespace google::protobuf {
class Message;
}

// Reads requests from their bytes. Both throw kInvalid.
namespace kiln::rpc {

// Parses a message, having first checked without allocating that it is within the limits and has no
// field that we would ignore. Two bytes on the wire can be a hundred times that once parsed.
void ParseWithinLimits(std::string_view bytes, google::protobuf::Message& message);

// The bytes of each CompileRequest in a CompileBatchRequest.
std::vector<std::string_view> SplitBatch(std::string_view bytes);

}  // namespace kiln::rpc
