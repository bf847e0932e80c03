#pragma once

#include <cstdint>
#include <source_location>
#include <stdexcept>
#include <string>

#include "kiln/base/format.h"

namespace kiln {

// Why something failed. Exit statuses, gRPC statuses and Python exceptions derive from this.
enum class ErrorCode : uint8_t {
  kInvalid = 1,   // The graph, file, option or launch breaks a rule.
  kFault,         // A kernel met bad data, such as an out-of-range index.
  kIncompatible,  // The artifact or compiler does not suit this machine or client.
  kBusy,          // Worth retrying later.
  kUnavailable,   // A server, device or library cannot be reached.
  kDenied,        // Credentials are missing or wrong.
  kInternal,      // A bug, or a compile that ran out of time or memory.
};

// The one exception that kiln throws. `what()` is one line that names the place and the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

template <typename... Args>
[[noreturn]] void Fail(ErrorCode code, std::format_string<const Args&...> pattern,
                       const Args&... arguments) {
  throw Error(code, Format(pattern, arguments...));
}

template <typename... Args>
[[noreturn]] void Invalid(std::format_string<const Args&...> pattern, const Args&... arguments) {
  Fail(ErrorCode::kInvalid, pattern, arguments...);
}

// Reports a bug in kiln, never bad input.
[[noreturn]] void Bug(const char* what,
                      std::source_location where = std::source_location::current());

}  // namespace kiln

// Holds in every build type: gRPC links only with NDEBUG, which disables assert().
#define KILN_CHECK(condition) ((condition) ? void() : ::kiln::Bug(#condition))
