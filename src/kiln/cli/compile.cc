#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <map>

#include "kiln/cli/command.h"
#include "kiln/cli/inputs.h"
#include "kiln/cli/output_files.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/client/bundle.h"
#include "kiln/client/client.h"
#include "kiln/client/recording.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// A folder stands for the graphs and recordings in it.
std::vector<std::string> ExpandFolders(const std::vector<std::string>& paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code ignored;
    if (!fs::is_directory(path, ignored)) {
      files.push_back(path);
      continue;
    }
    const size_t first = files.size();
    for (const fs::directory_entry& item : fs::directory_iterator(path, ignored)) {
      const fs::path type = item.path().extension();
      if (item.path().filename().string().starts_with('.')) continue;
      if (type == ".json" || type == ".kgrm" || type == kRecordingExtension) {
        files.push_back(item.path());
      }
    }
    if (files.size() == first) Invalid("{} holds no graph or recording", Quote(path));
    std::sort(files.begin() + first, files.end());
  }
  return files;
}

// A bar on stderr, only if that is a terminal, below the lines of results.
class Progress {
 public:
  explicit Progress(size_t total) : total_(total) { Draw(); }
  ~Progress() { Erase(); }

  void Advance(const std::string& result) {
    Erase();
    std::cout << result << std::flush;
    ++done_;
    Draw();
  }

 private:
  static constexpr size_t kWidth = 30;

  void Draw() const {
    const std::string bar(done_ * kWidth / total_, '#');
    if (visible_) std::cerr << Format("[{:<{}}] {}/{}", bar, kWidth, done_, total_);
  }
  void Erase() const {
    if (visible_) std::cerr << "\r\x1b[K";
  }

  const bool visible_ = isatty(STDERR_FILENO) != 0;
  const size_t total_;
  size_t done_ = 0;
};

class CompileCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Positional("GRAPH", paths_, "Graphs, recordings, or folders of them").Required();
    flags.Option("--target", "TARGET", targets_,
                 "host (default), cuda, or one such as cuda:sm_90; may repeat");
    flags.Switch("--no-cache", no_cache_, "Read and write no cache, to time the compiler");
    flags.Option("--export", "FILE", export_, "Write the kernels as a bundle, for --bundle");
    flags.Option("--output", "FILE", output_, "Write the artifact of the one graph, to load later");
    inputs_.Declare(flags);
    DeclareClient(flags, options_);
  }

  // One bad file does not keep the others out of the cache.
  void Run() override {
    const std::vector<std::string> files = ExpandFolders(paths_);
    const std::vector<Target> targets = NamedTargets();
    const size_t copies = std::max<size_t>(targets.size(), 1);
    if (!output_.empty() && files.size() * copies != 1) {
      Invalid("--output takes one graph and one target: write several as a bundle, with --export");
    }
    Client client(options_);
    Progress progress(files.size() * copies);
    for (const std::string& file : files) {
      try {
        Read(file, targets);
      } catch (const Error& error) {
        failures_.push_back(error);
        for (size_t i = 0; i < copies; ++i) progress.Advance("");
      }
    }
    for (const auto& [name, batch] : batches_)
      CompileAll(client, Target::Parse(name), batch, progress);

    if (failures_.empty()) return Write(files);
    const size_t others = failures_.size() - 1;
    Fail(failures_[0].code(), "{}{}", failures_[0].what(),
         others == 0
             ? ""
             : Format(" (and {} more of the {} graphs failed)", others, files.size() * copies));
  }

 private:
  struct Batch {
    std::vector<std::string> files;
    std::vector<Program> programs;
  };

  std::vector<Target> NamedTargets() const {
    std::vector<Target> targets;
    for (const std::string& name : SplitAtCommas(targets_)) {
      const Target target = ResolveTarget(name);
      if (std::ranges::count(targets, target) == 0) targets.push_back(target);
    }
    return targets;
  }

  // A recording keeps its own target, unless the user names some.
  void Read(const std::string& file, const std::vector<Target>& named) {
    const Recording item = inputs_.ReadGraphOrRecording(file);
    for (const Target& target : named.empty() ? std::vector{item.target} : named) {
      Batch& batch = batches_[target.ToString()];
      batch.files.push_back(file);
      batch.programs.push_back(item.program);
    }
  }

  void CompileAll(Client& client, const Target& target, const Batch& batch, Progress& progress) {
    const Clock::time_point start = Clock::now();
    const auto report = [&](size_t index, const CompileOutcome& outcome) {
      const std::string& file = batch.files[index];
      if (const Error* error = std::get_if<Error>(&outcome)) {
        failures_.emplace_back(error->code(), Format("{}: {}", Quote(file), error->what()));
        return progress.Advance("");
      }
      const auto& compiled = std::get<Compiled>(outcome);
      if (!export_.empty()) bundle_.Add(Hash(batch.programs[index]), target, compiled);
      artifact_ = compiled.artifact;
      const std::chrono::duration<double, std::milli> waited = Clock::now() - start;
      progress.Advance(Format("{} {:<8} {:8.1f} {}\n", compiled.key, NameOf(compiled.origin),
                              waited.count(), file));
    };
    client.CompileBatch(batch.programs, target, report, {.cache = !no_cache_, .warm = true});
  }

  void Write(const std::vector<std::string>& graphs) const {
    std::vector<fs::path> paths;
    if (!output_.empty()) paths.emplace_back(output_);
    if (!export_.empty()) paths.emplace_back(export_);
    OutputFiles files(paths, inputs_.PathsWith(graphs));
    if (!output_.empty()) files.Write(0, [&](std::ostream& stream) { stream << *artifact_; });
    if (!export_.empty()) {
      files.Write(paths.size() - 1, [&](std::ostream& stream) { bundle_.WriteTo(stream); });
    }
    files.Commit();
  }

  std::string output_;
  std::shared_ptr<const std::string> artifact_;  // The latest.
  std::string export_;
  Bundle bundle_;
  std::vector<std::string> paths_;
  std::vector<std::string> targets_;
  bool no_cache_ = false;
  InputFiles inputs_;
  ClientOptions options_;
  std::map<std::string, Batch> batches_;  // By target.
  std::vector<Error> failures_;
};

const Register<CompileCommand> kCompile("compile",
                                        "Compile graphs, to warm a cache or to write an artifact");

}  // namespace
}  // namespace kiln::cli
