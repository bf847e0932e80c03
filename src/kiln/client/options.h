#pragma once

#include <functional>
#include <string>

#include "kiln/base/setting.h"
#include "kiln/base/target.h"
#include "kiln/cache/options.h"
#include "kiln/rpc/options.h"

namespace kiln {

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
  // A folder that receives each distinct graph, for `kiln compile` to warm a cache with.
  std::string record = Setting("KILN_RECORD");

  StoreOptions stores;
  WorkerOptions workers;
  // Gives the fingerprint of the program that `workers` names, so that a cache hit starts no
  // process. Only a program that holds the compiler can; others leave it empty.
  std::function<std::string(const Target&)> local_fingerprint;
  // Hears, once each, of a fallback and of a cache folder that cannot be used. Empty logs to
  // stderr.
  std::function<void(const std::string&)> on_warning;
};

}  // namespace kiln
