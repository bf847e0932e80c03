// Stands in for `kiln worker`. A payload says how to behave, unless BEHAVE does; the artifact is
// the payload and the process id, so that no two workers give the same bytes.

#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "kiln/base/format.h"
#include "kiln/base/process.h"
#include "kiln/base/setting.h"
#include "kiln/cache/worker_protocol.h"
#include "kiln/runtime/artifact.h"

namespace {

void Behave(const std::string& payload) {
  const std::string argument = payload.substr(payload.rfind(' ') + 1);
  // "MISHAP once FOLDER" strikes only the worker that makes the folder.
  if (payload.find(" once ") != std::string::npos && !std::filesystem::create_directory(argument))
    return;
  if (payload.starts_with("kill")) std::raise(SIGKILL);
  if (payload.starts_with("suspend")) std::raise(SIGSTOP);
  if (payload.starts_with("crash")) std::raise(SIGILL);
  while (payload == "spin") getppid();
  while (payload.starts_with("await ") && !std::filesystem::exists(argument)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  for (std::vector<std::string> hoard; payload == "hoard" && hoard.size() < 1024;) {
    hoard.emplace_back(1 << 20, 'x');
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

int main() {
  using namespace kiln;
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  Pipe pipe = Pipe::ToParent();
  bool open = pipe.Send({worker_protocol::kGreeting, std::to_string(kArtifactAbi), "fake"});
  for (std::optional<Message> request; open && (request = pipe.Receive());) {
    const std::string& payload = request->at(3);
    Behave(Setting("BEHAVE", payload));
    open = pipe.Send({request->at(0), payload == "invalid" ? "1" : "0", "fake",
                      Format("{} by {}", payload, getpid())});
  }
}
