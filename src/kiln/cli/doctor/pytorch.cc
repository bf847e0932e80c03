#include <unistd.h>

#include <filesystem>
#include <sstream>

#include "kiln/base/process.h"
#include "kiln/cli/doctor/checks.h"

namespace kiln::cli::doctor {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTopic = "PyTorch";
// The releases that CI runs.
constexpr std::pair kOldest{2, 10};
constexpr std::pair kNewest{2, 16};

// Answers with a Message. It imports neither package: PyTorch alone takes seconds.
constexpr const char* kQuestion = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.metadata, importlib.util, os, struct
torch = next((found.version for found in importlib.metadata.distributions(name="torch")), "")
has_kiln = "yes" if importlib.util.find_spec("kiln") else ""
parts = [os.fsencode(text) for text in (sys.executable, torch, has_kiln)]
os.write(0, struct.pack("=4I", len(parts), *map(len, parts)) + b"".join(parts))
)";

std::string DefaultPython() {
  std::error_code ignored;
  const fs::path beside = fs::read_symlink(kThisProgram, ignored).replace_filename("python3");
  return access(beside.c_str(), X_OK) == 0 ? beside.string() : "python3";
}

std::optional<Message> Ask(const std::string& python, Duration patience) {
  try {
    ChildProcess child(python, {"-c", kQuestion});
    return child.pipe().Receive(Pipe::Clock::now() + patience);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::pair<int, int> ReleaseOf(const std::string& version) {
  std::pair release{0, 0};
  char dot = 0;
  std::istringstream(version) >> release.first >> dot >> release.second;
  return release;
}

}  // namespace

void CheckPytorch(Checkup& checkup, const std::string& python) {
  const std::string program = python.empty() ? DefaultPython() : python;
  const std::optional<Message> answer = Ask(program, checkup.patience());
  if (!answer || answer->size() != 3) {
    const std::string cause = Format("{} does not run, or gives no answer", Quote(program));
    if (python.empty()) return Checkup::Note(kTopic, "none: " + cause);
    return checkup.Problem(kTopic, cause, "Give --python the Python that runs your jobs.");
  }
  const std::string& path = (*answer)[0];
  const std::string& version = (*answer)[1];
  const bool has_kiln = !(*answer)[2].empty();

  const std::string found = Format("{} in {}", version.empty() ? "none" : version, path);
  if (!has_kiln) {
    Checkup::Note(kTopic, found + ", which has no kiln package (--python names another)");
  } else if (!version.empty() && ReleaseOf(version) < kOldest) {
    checkup.Problem(kTopic, found + " is too old",
                    Format("Install PyTorch {}.{} or later.", kOldest.first, kOldest.second));
  } else if (ReleaseOf(version) > kNewest) {
    Checkup::Note(kTopic,
                  Format("{}; kiln is tested up to {}.{}", found, kNewest.first, kNewest.second));
  } else {
    Checkup::Note(kTopic, found);
  }
}

}  // namespace kiln::cli::doctor
