#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <vector>

namespace kiln::cli {

// Files that take their names only once all of them are complete.
class OutputFiles {
 public:
  OutputFiles() = default;
  OutputFiles(const OutputFiles&) = delete;
  OutputFiles& operator=(const OutputFiles&) = delete;
  ~OutputFiles();

  // A pipe or a device, such as /dev/stdout, is written at once.
  void Write(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);
  void Commit();

 private:
  struct File {
    std::filesystem::path draft;
    std::filesystem::path path;
  };

  std::vector<File> files_;
};

}  // namespace kiln::cli
