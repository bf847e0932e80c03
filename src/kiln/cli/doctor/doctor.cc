#include "kiln/cli/command.h"
#include "kiln/cli/doctor/checks.h"
#include "kiln/cli/shared_flags.h"
#include "kiln/jit/toolchain/fingerprint.h"

namespace kiln::cli::doctor {
namespace {

// A check must reach the compiler that it names, and leave no trace in a job's state.
ClientOptions ForChecks(ClientOptions options) {
  options.no_fallback = true;
  options.always_ask = true;
  options.connect_timeout = {};
  options.stores.disk_cache = {};
  options.job.clear();
  options.bundle.clear();
  options.record.clear();
  return options;
}

class DoctorCommand : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Option("--server", "ADDRESS", options_.server, "Check the service there too");
    DeclareSecurity(flags, options_.security);
    DeclareStores(flags, options_.stores);
    flags.Option("--python", "PROGRAM", python_, "The Python whose PyTorch to check");
    flags.Option("--patience", "SECONDS", patience_, "How long any one check may take (20)");
  }

  void Run() override {
    Checkup checkup(patience_);
    Checkup::Note("kiln", Format("{}, {}", KILN_VERSION, Fingerprint(Target::Kind::kHost)));
    CheckVariables(checkup, refusals_);
    CheckCpu();
    const std::optional<UsableGpu> gpu = CheckGpus(checkup);
    const bool has_server = !options_.server.empty();
    const bool has_nvrtc = CheckNvrtc(checkup, gpu && !has_server && options_.bundle.empty());
    CheckPytorch(checkup, python_);
    CheckCache(checkup, options_.stores);
    CheckBundle(checkup, options_.bundle);

    ClientOptions options = ForChecks(options_);
    if (CheckServer(checkup, options)) CheckKernels(checkup, options, gpu);
    // Beside a server this is the fallback, and a pin may be of the server's build.
    if (has_server) options.fingerprint.clear();
    options.server.clear();
    if (!has_server || !options_.no_fallback) {
      CheckKernels(checkup, options, has_nvrtc ? gpu : std::nullopt);
    }
    checkup.Conclude();
  }

 private:
  const std::vector<std::string> refusals_ = DropBadVariables();  // Before options_ reads them.
  ClientOptions options_ = OwnClientOptions();
  std::string python_;
  Duration patience_{20'000};
};

const Register<DoctorCommand> kDoctor("doctor", "Check this machine, and say what to mend");

}  // namespace
}  // namespace kiln::cli::doctor
