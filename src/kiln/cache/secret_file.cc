#include "kiln/cache/secret_file.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "kiln/base/error.h"

namespace kiln {
namespace {

constexpr size_t kMaxFileBytes = 1 << 16;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr const char* kBlanks = " \t\r";

// Empty unless all of it is printable ASCII, as a header must be.
std::vector<std::string> ReadSecrets(const std::string& path) {
  std::string text(kMaxFileBytes, '\0');
  std::ifstream file(path);
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());

  std::vector<std::string> secrets;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    line.erase(line.find_last_not_of(kBlanks) + 1).erase(0, line.find_first_not_of(kBlanks));
    if (std::ranges::any_of(line, [](char c) { return c < ' ' || c > '~'; })) return {};
    if (!line.empty()) secrets.push_back(line);
  }
  return secrets;
}

}  // namespace

SecretFile::SecretFile(std::string_view flag, std::string path)
    : path_(std::move(path)), secrets_(ReadSecrets(path_)) {
  // The path is not shown: it may be the secret itself, given by mistake.
  if (secrets_.empty()) Invalid("{} must name a readable file with a line of ASCII text", flag);
}

std::vector<std::string> SecretFile::Secrets() {
  std::unique_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now - read_at_ > std::chrono::seconds(1)) {
    read_at_ = now;
    lock.unlock();  // A slow file system then delays one caller only.
    std::vector<std::string> fresh = ReadSecrets(path_);
    lock.lock();
    if (!fresh.empty()) secrets_ = std::move(fresh);
  }
  return secrets_;
}

}  // namespace kiln
