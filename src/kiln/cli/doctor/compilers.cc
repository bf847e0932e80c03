#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <numeric>

#include "kiln/cli/doctor/checks.h"
#include "kiln/cli/flags.h"
#include "kiln/client/client.h"
#include "kiln/graph/builder.h"
#include "kiln/runtime/array.h"

namespace kiln::cli::doctor {
namespace {

constexpr std::string_view kTopic = "kernel";
constexpr int64_t kRows = 3;
constexpr int64_t kColumns = 100;

Program SumsOfSquares() {
  GraphBuilder g;
  const auto x = g.Input("x", kF32, {kRows, kColumns});
  g.Output("sums", Sum(x * x, -1));
  return g.Build();
}

// The sums are whole numbers, so any order gives the same. Each run has other inputs, or one that
// wrote nothing could pass on the memory of the last.
void RunAndCompare(const Kernel& kernel) {
  static std::atomic<int> runs = 0;
  const Array x(kF32, std::array{kRows, kColumns});
  std::ranges::generate(x.elements<float>(), [next = ++runs]() mutable { return next++; });
  const Array sums = RunOnArrays(kernel, {&x, 1})[0];
  for (int64_t i = 0; i < kRows; ++i) {
    const std::span<float> row = x.elements<float>().subspan(i * kColumns, kColumns);
    const float wanted = std::inner_product(row.begin(), row.end(), row.begin(), 0.0F);
    if (const float got = sums.elements<float>()[i]; got != wanted) {
      Fail(ErrorCode::kInternal, "the result is wrong: {} where {} was due", got, wanted);
    }
  }
}

std::string_view RemedyForCompile(ErrorCode code, bool is_remote) {
  if (!is_remote)
    return "Check KILN_PROGRAM, KILN_NVRTC, KILN_FINGERPRINT and the limits of a compile.";
  switch (code) {
    case ErrorCode::kInvalid:
    case ErrorCode::kDenied:
      return "Check KILN_TOKEN_FILE, or KILN_TLS_CERT and KILN_TLS_KEY, with the server's "
             "operator.";
    case ErrorCode::kIncompatible:
      return "Run one release of kiln here and on the server, and check KILN_FINGERPRINT.";
    default:
      return "Read the server's log, or run `kiln doctor` on its machine.";
  }
}

// The server, or this machine's own workers.
class Compiler {
 public:
  Compiler(Checkup& checkup, const ClientOptions& options)
      : checkup_(checkup), options_(options), is_remote_(!options.server.empty()) {}

  // False if it gave no kernel.
  bool Check(const Target& target) {
    const std::string name = NameOf(target);
    Compiled compiled;
    try {
      if (!client_) {
        client_ =
            checkup_.Await([options = options_] { return std::make_shared<Client>(options); });
      }
      compiled = checkup_.Await([client = client_, target] {
        return client->CompileArtifact(SumsOfSquares(), target, {.cache = false});
      });
    } catch (const Error& error) {
      checkup_.Problem(kTopic, Format("{}: {}", name, error.what()),
                       RemedyForCompile(error.code(), is_remote_));
      return false;
    }
    checkup_.Check(kTopic,
                   "If other programs work on this device, report it as a bug, with this output.",
                   [name, compiled] {
                     try {
                       RunAndCompare(Kernel(*compiled.artifact));
                     } catch (const Error& error) {
                       Fail(error.code(), "{}: {}", name, error.what());
                     }
                     return Format("{} by {}: correct", name, compiled.fingerprint);
                   });
    return true;
  }

  // A driver runs the code of any NVRTC up to its own major version.
  bool SuitsDriver(const UsableGpu& gpu) {
    constexpr std::string_view kField = "/nvrtc-";
    const std::string build = BuildFor(gpu.target);
    const size_t field = build.find(kField);
    if (field == std::string::npos) return true;
    int nvrtc = 0;
    std::from_chars(&build[field + kField.size()], build.data() + build.size(), nvrtc);
    if (nvrtc <= gpu.driver.major) return true;
    checkup_.Problem(
        kTopic,
        Format("{}: the driver is for CUDA {}.{}, and cannot run code from NVRTC {}",
               NameOf(gpu.target), gpu.driver.major, gpu.driver.minor, nvrtc),
        Format("Update the driver (NVRTC 13 needs 580), or {} NVRTC {}.",
               is_remote_ ? "give the server" : "set KILN_NVRTC to", gpu.driver.major));
    return false;
  }

 private:
  std::string NameOf(const Target& target) const {
    return Format("{}, compiled {}", target.ToString(), is_remote_ ? "on the server" : "here");
  }

  std::string BuildFor(const Target& target) const {
    if (is_remote_) return client_->build();
    return options_.local_fingerprint ? options_.local_fingerprint(target) : "";
  }

  Checkup& checkup_;
  const ClientOptions options_;
  const bool is_remote_;
  std::shared_ptr<Client> client_;
};

}  // namespace

bool CheckServer(Checkup& checkup, const ClientOptions& options) {
  if (options.server.empty()) {
    Checkup::Note("server", "none");
    return false;
  }
  bool any_serves = false;
  std::vector<std::string> addresses = SplitAtCommas({options.server});
  if (addresses.back().empty()) addresses.pop_back();  // A client allows a comma at the end.
  for (const std::string& address : addresses) {
    ClientOptions one = options;
    one.server = address;
    one.security.token_file.clear();  // Health needs none, and a pipe can be read only once.
    any_serves |= checkup.Check(
        "server", "Check KILN_SERVER and the KILN_TLS_ variables, and that the server is running.",
        [one] {
          if (one.server.empty()) Invalid("the list has an empty address");
          Client(one).CheckHealth();
          return one.server + " is serving";
        });
  }
  return any_serves;
}

void CheckKernels(Checkup& checkup, const ClientOptions& options,
                  const std::optional<UsableGpu>& gpu) {
  Compiler compiler(checkup, options);
  if (compiler.Check(Target::Host()) && gpu && compiler.SuitsDriver(*gpu)) {
    compiler.Check(gpu->target);
  }
}

}  // namespace kiln::cli::doctor
