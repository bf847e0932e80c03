#include <fcntl.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <mutex>

#include "kiln/base/error.h"
#include "kiln/cli/command.h"
#include "kiln/jit/toolchain/fingerprint.h"

namespace kiln::cli {
namespace {

std::mutex warnings_mutex;
std::string warnings;

void AddFlag(CLI::App& parser, const Flag& flag) {
  const std::string help = flag.help + (flag.required ? " (required)" : "");
  if (!flag.is_positional() && flag.placeholder.empty()) {
    parser.add_flag(flag.name, help);
    return;
  }
  CLI::Option* option = parser.add_option(flag.name, help)->type_name(flag.placeholder);
  if (!flag.repeats) {
    option->take_last();
  } else if (flag.is_positional()) {
    option->expected(1, -1)->allow_extra_args();
  } else {
    option->take_all();
  }
}

void ReadFlag(const CLI::App& parser, const Flag& flag) {
  const std::vector<std::string>& texts = parser.get_option(flag.name)->results();
  for (const std::string& text : texts) flag.set(flag.name, text);
  if (!texts.empty()) return;
  if (const auto text = flag.is_positional() ? std::nullopt : Environment(flag.Variable())) {
    flag.set(flag.Variable(), *text);
  } else if (flag.required) {
    Invalid("{} is required; see `kiln {} --help`", flag.name, parser.get_name());
  }
}

std::string DescribeVersion() {
  std::string cuda;
  try {
    cuda = Fingerprint(Target::Kind::kCuda);
  } catch (const Error& error) {
    cuda = error.what();
  }
  return Format("kiln {}\nhost  {}\ncuda  {}", KILN_VERSION, Fingerprint(Target::Kind::kHost),
                cuda);
}

void ParseAndRun(int argc, char** argv) {
  CLI::App app("kiln compiles tensor graphs and event kernels to host and CUDA code.", "kiln");
  app.footer("Each option can also come from the environment: --cache-dir is KILN_CACHE_DIR.");
  app.set_version_flag("--version", DescribeVersion, "Show the version and the fingerprints");
  app.require_subcommand(0, 1);

  std::unique_ptr<Command> command;
  Flags flags;
  std::ranges::sort(Commands(), {}, &CommandEntry::name);
  for (const CommandEntry& entry : Commands()) {
    CLI::App* parser = app.add_subcommand(entry.name, entry.summary);
    if (entry.summary.empty()) parser->group("");
    if (argc < 2 || entry.name != argv[1]) continue;
    command = entry.make();
    command->Declare(flags);
    for (const Flag& flag : flags.all()) AddFlag(*parser, flag);
  }

  if (!command && argc > 1 && argv[1][0] != '-') {
    Invalid("unknown command {}; `kiln --help` lists them", Quote(argv[1]));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    Invalid("{}; see `kiln {}--help`", error.what(), command ? Format("{} ", argv[1]) : "");
  }
  if (!command) Invalid("name a command; see `kiln --help`");
  for (const Flag& flag : flags.all()) ReadFlag(*app.get_subcommand(argv[1]), flag);
  command->Run();
}

int ExitStatusOf(ErrorCode code) {
  if (code == ErrorCode::kInvalid) return 2;
  return code == ErrorCode::kFault ? 3 : 1;
}

// Otherwise the next file or socket would take a closed descriptor's number, and get our output.
// Writing to these fails, as it would have.
void ReserveStandardDescriptors() {
  for (int number = STDIN_FILENO; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

int Report(std::string message, int status) {
  std::ranges::replace_if(message, [](char c) { return c >= 0 && c < ' '; }, ' ');
  std::cerr << "kiln: " + message + "\n";
  return status;
}

}  // namespace

void DeferWarning(const std::string& message) {
  const std::scoped_lock lock(warnings_mutex);
  warnings += "kiln: warning: " + message + "\n";
}

}  // namespace kiln::cli

int main(int argc, char** argv) {
  using namespace kiln;
  cli::ReserveStandardDescriptors();
  // gRPC's threads outlive main, and OpenSSL's cleanup would free what they still use.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  try {
    cli::ParseAndRun(argc, argv);
    if (!std::cout.flush() || std::fflush(stdout) != 0) {
      Fail(ErrorCode::kUnavailable, "cannot write to stdout: {}", std::strerror(errno));
    }
    std::cerr << cli::warnings;
    return 0;
  } catch (const Error& error) {
    return cli::Report(error.what(), cli::ExitStatusOf(error.code()));
  } catch (const std::bad_alloc&) {
    return cli::Report("out of memory", 1);
  } catch (const std::exception& error) {
    return cli::Report(error.what(), 1);
  }
}
