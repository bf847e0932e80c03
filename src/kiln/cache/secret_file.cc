#include "kiln/cache/secret_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "kiln/base/error.h"
#include "kiln/base/file_descriptor.h"

namespace kiln {
namespace {

constexpr size_t kMaxFileBytes = 4 << 20;
constexpr size_t kMaxNameBytes = 64;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNameField = " name=";

std::string ReadToEnd(const FileDescriptor& file) {
  if (!file) Invalid("it cannot be read: {}", std::strerror(errno));
  std::string text;
  std::array<char, 4096> block{};
  while (const ssize_t got = read(file.get(), block.data(), block.size())) {
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) Invalid("it cannot be read: {}", std::strerror(errno));
    text.append(block.data(), got);
    if (text.size() > kMaxFileBytes) Invalid("it is larger than {} MiB", kMaxFileBytes >> 20);
  }
  return text;
}

// Windows PowerShell writes UTF-16. Only ASCII matters here, so all else becomes one odd byte.
std::string Narrow(std::string_view text) {
  const bool big_endian = text.starts_with("\xFE\xFF");
  if (!big_endian && !text.starts_with("\xFF\xFE")) return std::string(text);
  std::string narrow;
  for (size_t i = 2; i + 1 < text.size(); i += 2) {
    narrow += text[big_endian ? i : i + 1] == 0 ? text[big_endian ? i + 1 : i] : '\xFF';
  }
  return narrow;
}

std::string Trim(std::string text) {
  text.erase(text.find_last_not_of(' ') + 1);
  return text.erase(0, text.find_first_not_of(' '));
}

std::vector<std::string> TrimmedLines(std::string_view bytes) {
  const std::string text = Narrow(bytes);
  std::vector<std::string> lines;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    std::string line = text.substr(start, end - start);
    // Any line may have one, since files get joined.
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    std::ranges::replace(line, '\t', ' ');
    lines.push_back(Trim(std::move(line)));
    start = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  return lines;
}

// As a header must be.
bool IsPrintable(std::string_view text) {
  return std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
}

TokenLine ParseLine(int number, const std::string& text) {
  TokenLine line{.number = number, .token = text};
  if (!IsPrintable(text)) line.flaw = "has a character that is not printable ASCII";
  const std::string padded = ' ' + text;
  const size_t field = padded.find(kNameField);
  if (field == std::string::npos) return line;
  line.token = Trim(padded.substr(0, field));
  line.name = padded.substr(field + kNameField.size());
  if (line.token.empty() || line.name.empty() || line.name.size() > kMaxNameBytes ||
      line.name.find_first_of(" ,=") != std::string::npos) {
    line.flaw =
        Format("is not TOKEN name=NAME, with one word of up to {} bytes as NAME", kMaxNameBytes);
  }
  return line;
}

}  // namespace

std::string ReadCredentials(const std::string& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file && fstat(file.get(), &status) == 0 && !S_ISREG(status.st_mode)) {
    Invalid("it is not a plain file");
  }
  return ReadToEnd(file);
}

bool IsPipe(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISFIFO(status.st_mode);
}

std::string ReadPipe(const std::string& path) {
  return ReadToEnd(FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
}

std::vector<TokenLine> ParseTokens(std::string_view text) {
  std::vector<TokenLine> tokens;
  int number = 0;
  for (const std::string& line : TrimmedLines(text)) {
    ++number;
    if (line.empty() || line.starts_with('#')) continue;
    tokens.push_back(ParseLine(number, Trim(line.substr(0, line.find(" #")))));
  }
  return tokens;
}

SecretFile::SecretFile(std::string_view flag, std::string path, Kind kind)
    : path_(std::move(path)), kind_(kind) {
  try {
    secret_ = FirstIn(IsPipe(path_) ? ReadPipe(path_) : ReadCredentials(path_));
  } catch (const Error& error) {
    Invalid("{} must name a file that holds a secret, but {}", flag, error.what());
  }
}

std::string SecretFile::FirstIn(std::string_view text) const {
  if (kind_ == Kind::kToken) {
    const std::vector<TokenLine> lines = ParseTokens(text);
    if (lines.empty()) Invalid("it has none");
    if (!lines[0].flaw.empty()) Invalid("line {} {}", lines[0].number, lines[0].flaw);
    return lines[0].token;
  }
  for (const std::string& line : TrimmedLines(text)) {
    if (!IsPrintable(line)) Invalid("it has a character that is not printable ASCII");
    if (!line.empty()) return line;
  }
  Invalid("it has none");
}

std::string SecretFile::Secret() {
  std::unique_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now - read_at_ < std::chrono::seconds(1)) return secret_;
  read_at_ = now;
  std::string secret = secret_;
  lock.unlock();  // A slow file system then delays one caller only.
  try {
    if (!IsPipe(path_)) secret = FirstIn(ReadCredentials(path_));
  } catch (const Error&) {
    return secret;
  }
  lock.lock();
  return secret_ = secret;
}

}  // namespace kiln
