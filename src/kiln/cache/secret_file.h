#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <vector>

namespace kiln {

// Tokens or a password, one to a line. The file is read again when it is a second old, so secrets
// rotate without a restart. Thread-safe.
class SecretFile {
 public:
  // Throws kInvalid, naming `flag`, unless the file holds a secret.
  SecretFile(std::string_view flag, std::string path);

  // Never empty: while the file is missing or blank, as in mid-update, the last secrets stand.
  std::vector<std::string> Secrets();

 private:
  const std::string path_;
  std::mutex mutex_;
  std::vector<std::string> secrets_;
  std::chrono::steady_clock::time_point read_at_ = std::chrono::steady_clock::now();
};

}  // namespace kiln
