#include "kiln/runtime/fork.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>

namespace kiln {
namespace {

int depth = 0;

[[gnu::constructor]] void CountForks() {
  pthread_atfork(nullptr, nullptr, [] { ++depth; });
}

// Linux flags a process that has forked and not called exec since. See proc_pid_stat(5).
bool ForkedWithoutExec() {
  constexpr unsigned kForkNoExec = 0x40;
  std::string text;
  std::getline(std::ifstream("/proc/self/stat"), text, '\0');
  std::istringstream fields(text.substr(text.rfind(')') + 1));  // The name may hold anything.
  char state = 0;
  int64_t skipped = 0;
  unsigned flags = 0;
  fields >> state >> skipped >> skipped >> skipped >> skipped >> skipped >> flags;
  return (flags & kForkNoExec) != 0;
}

}  // namespace

int ForkDepth() { return depth; }

bool ForkedBeforeLoading() {
  thread_local const bool forked = syscall(SYS_gettid) == getpid() && ForkedWithoutExec();
  return forked;
}

}  // namespace kiln
