#pragma once

#include <string>

#include "kiln/base/setting.h"

namespace kiln {

// Where artifacts are kept on this machine.
struct StoreOptions {
  // Empty means `kiln` under XDG_CACHE_HOME.
  std::string cache_dir = Setting("KILN_CACHE_DIR");
  // Uses the folder even if other users can write to it, and so can choose the code that we run.
  bool trust_cache_dir = Setting("KILN_TRUST_CACHE_DIR", false);
  ByteSize disk_cache = Setting("KILN_DISK_CACHE", ByteSize{4ULL << 30});  // 0 turns it off.
  ByteSize memory_cache = Setting("KILN_MEMORY_CACHE", ByteSize{256 << 20});
  // How long a store that failed is left alone.
  Duration store_retry = Setting("KILN_STORE_RETRY", Duration(10'000));
};

// The processes that compile on this machine.
struct WorkerOptions {
  int workers = Setting("KILN_WORKERS", 0);  // At most. 0 means one for each usable CPU.
  Duration compile_timeout = Setting("KILN_COMPILE_TIMEOUT", Duration(120'000));
  ByteSize compile_memory = Setting("KILN_COMPILE_MEMORY", ByteSize{4ULL << 30});
  // How many compiles may wait for a worker.
  int queue = Setting("KILN_QUEUE", 4096);
  // A worker is replaced after this many compiles, in case the compiler leaks.
  int recycle_after = Setting("KILN_RECYCLE_AFTER", 1000);
  // The `kiln` program. Empty means the one beside this library, else the one on PATH.
  std::string program = Setting("KILN_PROGRAM");
  // Whether `workers` bounds all of this user's processes on the node that say so, together.
  bool node_wide = false;
};

}  // namespace kiln
