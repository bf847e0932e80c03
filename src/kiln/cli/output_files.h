#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

namespace kiln::cli {

// A command's results. They take their names only once all of them are complete.
class OutputFiles {
 public:
  // Throws kInvalid if one of `paths` is, under any name, one of the `sources` or another path.
  OutputFiles(std::vector<std::filesystem::path> paths, const std::vector<std::string>& sources);
  OutputFiles(const OutputFiles&) = delete;
  OutputFiles& operator=(const OutputFiles&) = delete;
  ~OutputFiles();

  // Writes paths[number]. A pipe or a device, such as /dev/stdout, is written at once.
  void Write(size_t number, const std::function<void(std::ostream&)>& write);
  void Commit();

 private:
  struct File {
    std::filesystem::path draft;
    std::filesystem::path path;
  };

  std::vector<std::filesystem::path> paths_;
  std::vector<File> files_;
};

}  // namespace kiln::cli
