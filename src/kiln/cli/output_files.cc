#include "kiln/cli/output_files.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "kiln/base/error.h"

namespace kiln::cli {

namespace fs = std::filesystem;

OutputFiles::~OutputFiles() {
  std::error_code ignored;
  for (const File& file : files_) fs::remove(file.draft, ignored);
}

void OutputFiles::Write(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  std::error_code ignored;  // Opening the file reports the cause.
  const fs::file_status status = fs::status(path, ignored);
  if (fs::is_directory(status)) Invalid("cannot write {}: it is a folder", Quote(path.string()));
  fs::path draft = path;
  if (!fs::is_other(status)) {
    // The file behind a link is replaced, and the link stays.
    const fs::path file = fs::exists(status) ? fs::canonical(path) : path;
    draft = file.parent_path() / Format(".kiln-{}-{}.tmp", getpid(), files_.size());
    files_.push_back({draft, file});
  }
  std::ofstream stream(draft, std::ios::binary);
  if (stream) write(stream);
  if (stream) stream.close();
  if (!stream) {
    const ErrorCode code =
        errno == ENOENT || errno == ENOTDIR ? ErrorCode::kInvalid : ErrorCode::kUnavailable;
    const char* cause = std::strerror(errno);
    Fail(code, "cannot write {}: {}", Quote(path.string()), cause);
  }
}

void OutputFiles::Commit() {
  for (const File& file : files_) fs::rename(file.draft, file.path);
  files_.clear();
}

}  // namespace kiln::cli
