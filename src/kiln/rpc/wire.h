#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace google::protobuf {
class Message;
}

// Reads requests from their bytes. Both throw kInvalid.
namespace kiln::rpc {

// Ends the message about a field that the server does not know.
inline constexpr std::string_view kNewerClientHint = "is the client newer than the server?";

// Parses a message, having first checked without allocating that it is within the limits and has no
// field that we would ignore. Two bytes on the wire can be a hundred times that once parsed.
void ParseWithinLimits(std::string_view bytes, google::protobuf::Message& message);

// The bytes of each CompileRequest in a CompileBatchRequest.
std::vector<std::string_view> SplitBatch(std::string_view bytes);
// The reverse, a request at a time.
void AppendToBatch(std::string_view request, std::string& batch);

}  // namespace kiln::rpc
