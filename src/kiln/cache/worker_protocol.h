#pragma once

#include <string_view>

// What passes over the Pipe to `kiln worker`:
//
//   at its start   kGreeting, the artifact ABI, the host fingerprint
//   a request      an id, a verb, the target, a payload
//   its reply      the id, the ErrorCode's number or "0", the fingerprint, a payload or a message
namespace kiln::worker_protocol {

inline constexpr std::string_view kGreeting = "kiln worker 2";

inline constexpr std::string_view kCompile = "compile";  // A canonical v1::Program to an artifact.
// A v1::CompileRequest, as it reached the server, to an artifact or to its RequestSummary.
inline constexpr std::string_view kCompileRequest = "compile request";
inline constexpr std::string_view kSummarize = "summarize";
inline constexpr std::string_view kExplain = "explain";    // A v1::ExplainRequest to text.
inline constexpr std::string_view kIdentify = "identify";  // For the fingerprint alone.
inline constexpr std::string_view kWarmUp = "warm up";

}  // namespace kiln::worker_protocol
