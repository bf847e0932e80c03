#pragma once

#include <functional>
#include <string>

#include "kiln/base/setting.h"
#include "kiln/base/target.h"
#include "kiln/cache/options.h"
#include "kiln/rpc/options.h"

namespace kiln {

// What the ranks of a job have in common: KILN_JOB, else what their launcher set. Empty if unknown.
std::string JobIdFromEnvironment();

// Every default below comes from the environment variable that it names.

struct ClientOptions {
  // HOST:PORT or unix:PATH, or several with commas between. Empty compiles locally.
  std::string server = Setting("KILN_SERVER");
  SecurityOptions security;
  // Accepts artifacts only from the compiler with this fingerprint, or with this build id.
  std::string fingerprint = Setting("KILN_FINGERPRINT");
  // How long the service may go without answering any graph of a call, queueing included.
  Duration timeout = Setting("KILN_TIMEOUT", Duration(600'000));
  // How long to keep trying a service that is unreachable or serves another compiler.
  Duration connect_timeout = Setting("KILN_CONNECT_TIMEOUT", Duration(5'000));
  // Forbids compiling locally after that.
  bool no_fallback = Setting("KILN_NO_FALLBACK", false);
  // Asks the service even for a kernel that this node was served before, and keeps none.
  bool always_ask = Setting("KILN_ALWAYS_ASK", false);
  // Clients with one job id get their kernels from one build of the compiler.
  std::string job = JobIdFromEnvironment();
  // With no job id, the Client::build() of an earlier client, whose work this one carries on.
  std::string build;
  // A file from `kiln compile --export`, whose kernels need no server and no compiler.
  std::string bundle = Setting("KILN_BUNDLE");
  // A folder that receives each distinct graph, for `kiln compile` to warm a cache with.
  std::string record = Setting("KILN_RECORD");
  // How long to wait for another process's trace, and to make others wait for ours.
  Duration trace_wait = Setting("KILN_TRACE_WAIT", Duration(120'000));

  StoreOptions stores;
  WorkerOptions workers;
  // Gives the fingerprint of the program that `workers` names, so that a cache hit starts no
  // process. Only a program that holds the compiler can; others leave it empty.
  std::function<std::string(const Target&)> local_fingerprint;
  // Hears, once each and on any thread, of a fallback, a change of build and a cache folder that
  // cannot be used. Empty logs to stderr.
  std::function<void(const std::string&)> on_warning;
};

}  // namespace kiln
