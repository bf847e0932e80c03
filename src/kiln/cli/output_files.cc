#include "kiln/cli/output_files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "kiln/base/error.h"

namespace kiln::cli {

namespace fs = std::filesystem;

namespace {

using FileId = std::pair<dev_t, ino_t>;

// Nothing for a pipe or a device, which writing does not replace.
std::optional<FileId> RegularFileAt(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return FileId(status.st_dev, status.st_ino);
}

}  // namespace

OutputFiles::OutputFiles(std::vector<fs::path> paths, const std::vector<std::string>& sources)
    : paths_(std::move(paths)) {
  std::map<FileId, std::string> taken;
  for (const std::string& source : sources) {
    if (const auto id = RegularFileAt(source)) taken.emplace(*id, "the input " + Quote(source));
  }
  std::set<fs::path> new_files;
  for (const fs::path& path : paths_) {
    // The path may lead through folders that are yet to be made, and out of them again.
    std::error_code ignored;
    const bool exists = fs::exists(path, ignored);
    const fs::path file =
        exists ? path : fs::weakly_canonical(fs::absolute(path, ignored), ignored);
    if (!exists && !file.empty() && !new_files.insert(file).second) {
      Invalid("writing {} would replace another output; rename one", Quote(path.string()));
    }
    const auto id = RegularFileAt(file);
    if (!id) continue;
    const auto [owner, is_free] = taken.emplace(*id, "the output " + Quote(path.string()));
    if (!is_free) {
      Invalid("writing {} would replace {}; send the output elsewhere", Quote(path.string()),
              owner->second);
    }
  }
}

OutputFiles::~OutputFiles() {
  std::error_code ignored;
  for (const File& file : files_) fs::remove(file.draft, ignored);
}

void OutputFiles::Write(size_t number, const std::function<void(std::ostream&)>& write) {
  const fs::path& path = paths_[number];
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
  std::set<std::optional<FileId>> written;
  for (const File& file : files_) {
    // Two new names may be one where the file system ignores case.
    if (written.contains(RegularFileAt(file.path))) {
      Invalid("writing {} would replace another output; rename one", Quote(file.path.string()));
    }
    if (const auto id = RegularFileAt(file.draft)) written.insert(id);
    fs::rename(file.draft, file.path);
  }
  files_.clear();
}

}  // namespace kiln::cli
