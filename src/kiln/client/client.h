#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "kiln/base/error.h"
#include "kiln/base/origin.h"
#include "kiln/base/target.h"
#include "kiln/client/options.h"
#include "kiln/graph/program.h"
#include "kiln/runtime/kernel.h"

namespace kiln {

namespace client {
class Traces;
}

struct CompileOptions {
  bool cache = true;  // False reads and writes no cache, for timing compiles.
  bool warm = false;  // Has the service put a hit into each of its stores that lacks it.
};

struct Compiled {
  std::shared_ptr<const std::string> artifact;  // What Kernel loads. Its digest has been checked.
  std::string key;                              // In hex.
  Origin origin = Origin::kCompiled;
  std::string fingerprint;  // Of the compiler that made it.
};

using CompileOutcome = std::variant<Compiled, Error>;

struct ExplainRequest {
  const Program* other = nullptr;  // Says why its key differs.
  bool ir = false;
  bool code = false;     // LLVM IR or CUDA C++.
  bool picture = false;  // Graphviz source, in place of the text.
  bool passes = false;   // The program after each of the compiler's passes.
};

// Gets kernels from a kiln service, or from worker processes of its own. Thread-safe. It does not
// survive a fork: make a new one in the child.
class Client {
 public:
  // Throws kInvalid for a bad address or credentials. It connects, or starts a worker, on first
  // use.
  explicit Client(ClientOptions options = {});
  ~Client();

  // A loaded kernel, which may outlive the client.
  std::shared_ptr<Kernel> Compile(const Program& program, const Target& target = Target::Host(),
                                  const CompileOptions& options = {});

  // The artifact alone, so `target` may be another machine's.
  Compiled CompileArtifact(const Program& program, const Target& target,
                           const CompileOptions& options = {});

  // Calls `on_result` once for each program, on this thread, as results become ready.
  using OnResult = std::function<void(size_t index, CompileOutcome outcome)>;
  void CompileBatch(std::span<const Program> programs, const Target& target,
                    const OnResult& on_result, const CompileOptions& options = {});

  std::string Explain(const Program& program, const Target& target,
                      const ExplainRequest& request = {});

  // Starts a local worker in the background, for a caller who expects a miss soon. With a server
  // it does nothing.
  void Prestart(const Target& target);

  // Throws unless the service says that it is serving. With no server, a worker must start.
  void CheckHealth();

  // How many graphs were compiled locally because the service could not be used.
  uint64_t fallback_count() const;

  // The fingerprint of the service's build that the job uses. Empty until it has one.
  std::string build() const;

  // For kiln's own framework backends. Its header is not installed.
  client::Traces& traces();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kiln
