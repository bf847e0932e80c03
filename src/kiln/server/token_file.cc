#include "kiln/server/token_file.h"

#include <ranges>
#include <thread>

#include "kiln/base/error.h"
#include "kiln/cache/secret_file.h"

namespace kiln::server {
namespace {

// A file system that hangs must not keep a revoked token alive.
constexpr Duration kLongestUnread(60'000);
// An editor empties or renames a file for a moment as it saves. That is no revocation.
constexpr Duration kSavingTime(100);

std::string ReadSettled(const std::string& path) {
  try {
    if (std::string text = ReadCredentials(path); !text.empty()) return text;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the second try reports it.
  }
  std::this_thread::sleep_for(kSavingTime);
  return ReadCredentials(path);
}

}  // namespace

TokenFile::TokenFile(std::string path) : path_(std::move(path)), is_pipe_(IsPipe(path_)) {
  const std::string flaw = is_pipe_ ? Load(ReadPipe(path_)) : Reload();
  if (!flaw.empty()) Invalid("--token-file must name a file of tokens, but {}", flaw);
}

std::string TokenFile::Reload() {
  if (is_pipe_) return {};
  try {
    return Load(ReadSettled(path_));
  } catch (const Error& error) {
    const std::scoped_lock lock(mutex_);
    read_at_.reset();
    return error.what();
  }
}

std::string TokenFile::Load(const std::string& text) {
  decltype(names_) names;
  std::string flaw;
  for (const TokenLine& line : ParseTokens(text)) {
    if (line.flaw.empty()) {
      names.emplace(Sha256(line.token), line.name);
    } else if (flaw.empty()) {
      flaw = Format("line {} {}", line.number, line.flaw);
    }
  }
  if (names.empty() && flaw.empty()) flaw = "it has none";
  const std::scoped_lock lock(mutex_);
  names_ = std::move(names);
  read_at_ = Clock::now();
  return flaw;
}

std::string TokenFile::NameOf(std::string_view token) const {
  const Digest digest = Sha256(token);
  const std::scoped_lock lock(mutex_);
  if (!IsFresh()) Fail(ErrorCode::kUnavailable, "the server cannot read its token file");
  const auto found = names_.find(digest);
  if (found == names_.end()) Fail(ErrorCode::kDenied, "the token is wrong; check --token-file");
  return found->second;
}

bool TokenFile::readable() const {
  const std::scoped_lock lock(mutex_);
  return IsFresh();
}

std::vector<Digest> TokenFile::digests() const {
  const std::scoped_lock lock(mutex_);
  const auto digests = std::views::keys(names_);
  return {digests.begin(), digests.end()};
}

bool TokenFile::IsFresh() const {
  return read_at_ && (is_pipe_ || Clock::now() - *read_at_ < kLongestUnread);
}

}  // namespace kiln::server
