#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

// The bytes of a small file of credentials. Throws kInvalid with the cause but not the path, which
// may be the secret itself, given by mistake.
std::string ReadCredentials(const std::string& path);

// Whether it is a pipe, such as the shell's <(...), which can be read only once. Only such a path
// is read with ReadPipe.
bool IsPipe(const std::string& path);
std::string ReadPipe(const std::string& path);

// A line of a token file: TOKEN [name=NAME] [# COMMENT].
struct TokenLine {
  int number = 0;
  std::string token;
  std::string name;
  std::string flaw;  // If not empty, why the line is no token.
};

// Takes the text as any editor saves it. Blank lines and comments are left out.
std::vector<TokenLine> ParseTokens(std::string_view text);

// The secret that this process presents: the first in its file. The file is read again when it is a
// second old, so secrets rotate without a restart. Thread-safe.
class SecretFile {
 public:
  // A password is its whole line, since it may hold a '#'.
  enum class Kind : uint8_t { kToken, kPassword };

  // Throws kInvalid, naming `flag`, unless the file holds a secret.
  SecretFile(std::string_view flag, std::string path, Kind kind = Kind::kToken);

  // While the file is missing or blank, as in mid-update, the last secret stands: whether it is
  // still good is for the other end to say.
  std::string Secret();

 private:
  std::string FirstIn(std::string_view text) const;

  const std::string path_;
  const Kind kind_;
  std::mutex mutex_;
  std::string secret_;
  std::chrono::steady_clock::time_point read_at_ = std::chrono::steady_clock::now();
};

}  // namespace kiln
