#pragma once

#include <string>
#include <string_view>

#include "kiln/base/target.h"
#include "kiln/graph/program.h"

// Reads a v1::CompileRequest from the bytes that a client sent. A graph can take far more memory
// than its bytes, so the server does this itself only for short requests.
namespace kiln {

struct DecodedRequest {
  Program canonical;
  Target target;
  std::string pin;
  bool use_cache = true;
};

// Throws kInvalid, or kIncompatible for another artifact ABI.
DecodedRequest DecodeRequest(std::string_view bytes);

// A target that is named in full, since "host" or "cuda" would be the server's own.
Target TargetOfRequest(const std::string& name);

// All that the server needs to know of a request.
struct RequestSummary {
  Digest graph{};
  Target target;
  std::string pin;
  bool use_cache = true;

  static RequestSummary Of(std::string_view request);
  std::string Serialize() const;
  static RequestSummary Parse(std::string_view bytes);
};

}  // namespace kiln
