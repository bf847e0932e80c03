#include "kiln/base/cpus.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

namespace kiln {
namespace {

namespace fs = std::filesystem;

// In CPUs. Version 2 has "QUOTA PERIOD" in one file and version 1 a file for each; no limit reads
// as "max" or -1.
double QuotaOf(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : INFINITY;
}

double CgroupQuota() {
  double least = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && controllers != "cpu" && controllers != "cpu,cpuacct") continue;
    fs::path group = fs::path("/sys/fs/cgroup") / controllers;
    least = std::min(least, QuotaOf(group));
    for (const fs::path& step : fs::path(path).relative_path()) {
      least = std::min(least, QuotaOf(group /= step));
    }
  }
  return least;
}

}  // namespace

int UsableCpus() {
  cpu_set_t allowed;
  const double cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                          ? CPU_COUNT(&allowed)
                          : static_cast<int>(std::thread::hardware_concurrency());
  return static_cast<int>(std::max(1.0, std::min(cpus, std::ceil(CgroupQuota()))));
}

}  // namespace kiln
