#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <string_view>

#include "kiln/cache/pipeline/pipeline.h"
#include "kiln/server/telemetry.h"

namespace kiln::v1 {
class CompileResponse;
}

namespace kiln::server {

// Takes requests as the bytes that arrived. One that was seen before is not parsed again while its
// artifact is in memory or under way. Others are decoded on threads that never compile.
class FrontDesk {
 public:
  FrontDesk(Pipeline& pipeline, Telemetry& telemetry, size_t memo_bytes);

  struct Served {
    Found found;
    std::string fingerprint;

    void WriteTo(v1::CompileResponse& response) const;
  };
  using Answer = std::variant<Served, Error>;

  // Neither blocks. Each calls `done` once, on any thread, perhaps before it returns. The request
  // must live until then.
  void Compile(std::string_view request, const std::string& client,
               const std::function<void(Answer)>& done);
  void Explain(std::string_view request, const std::string& client,
               const std::function<void(Pipeline::Answer)>& done);

 private:
  struct Memo {
    Key key;
    std::string fingerprint;
  };

  Cache::Done Answerer(std::string fingerprint, std::function<void(Answer)> done);
  void Decode(size_t bytes, std::function<void()> work, std::function<void(const Error&)> refuse);
  CompileJob JobOf(std::string_view request);

  Pipeline& pipeline_;
  Telemetry& telemetry_;
  Lru<Memo> memos_;  // By the digest of a request that was found valid.
  std::atomic<size_t> undecoded_bytes_ = 0;
  TaskRunner decoders_;
};

}  // namespace kiln::server
