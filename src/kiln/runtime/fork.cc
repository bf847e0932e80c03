#include "kiln/runtime/fork.h"

#include <pthread.h>

namespace kiln {
namespace {

int depth = 0;

[[gnu::constructor]] void CountForks() {
  pthread_atfork(nullptr, nullptr, [] { ++depth; });
}

}  // namespace

int ForkDepth() { return depth; }

}  // namespace kiln
