#pragma once

#include <new>
#include <system_error>

#include "kiln/base/error.h"

namespace kiln {

// A want of memory, threads or files is the machine's trouble, so another machine may do better.
// Any other exception that is not ours is a bug.
inline Error AsError(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr ||
      dynamic_cast<const std::system_error*>(&exception) != nullptr) {
    return {ErrorCode::kUnavailable, Format("the machine ran short: {}", exception.what())};
  }
  return {ErrorCode::kInternal, exception.what()};
}

inline Error ShuttingDown() { return {ErrorCode::kUnavailable, "the compiler is shutting down"}; }
inline Error Abandoned() { return {ErrorCode::kUnavailable, "nobody waits for this any more"}; }

}  // namespace kiln
