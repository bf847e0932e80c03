#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kiln/cache/lru.h"
#include "kiln/cache/task_runner.h"

namespace kiln::server {

// The tokens that the server accepts: those in the file when it was last read, and no others.
// Thread-safe.
class TokenFile {
 public:
  // Throws kInvalid unless the file holds a token, and no flawed line.
  explicit TokenFile(std::string path);

  // Reads the file again. Returns what is wrong with it, or nothing. A flawed line admits nobody,
  // and neither does a file that cannot be read.
  std::string Reload();

  // The name that the file gives the token, which may be empty. Throws kDenied for a token that it
  // does not hold, and kUnavailable while it cannot be read.
  std::string NameOf(std::string_view token) const;
  bool readable() const;
  // Of the tokens that it held when it was last read.
  std::vector<Digest> digests() const;

 private:
  std::string Load(const std::string& text);
  bool IsFresh() const;

  const std::string path_;
  const bool is_pipe_;
  mutable std::mutex mutex_;
  // By digest, so the time to look a token up tells nothing about the others.
  std::unordered_map<Digest, std::string, DigestHash> names_;
  std::optional<Clock::time_point> read_at_;
};

}  // namespace kiln::server
