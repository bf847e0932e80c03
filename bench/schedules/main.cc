// Times many schedules of each graph, and gives the cost model's counts for them. Each command
// reads and writes JSON lines. docs/schedules.md says how they fit together.

#include <CLI/CLI.hpp>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "kiln/base/error.h"
#include "kiln/jit/compile_kernels.h"
#include "kiln/runtime/artifact.h"
#include "timer.h"
#include "trials.h"

namespace kiln::bench {
namespace {

using Json = nlohmann::json;

struct Options {
  std::string target;
  std::filesystem::path cases;
  std::filesystem::path folder;
  std::filesystem::path beside;
  size_t rivals = 20;
  size_t share = 0;
  size_t shares = 1;
  double seconds = 1e9;
  std::vector<std::string> schedules;
  std::optional<uint64_t> seed;
};

struct Case {
  std::string name;
  Graph graph;
  int64_t id_bound;
};

Case CaseOf(const Json& json) {
  return {json["name"], std::get<Graph>(Canonicalize(ParseJson(json["graph"].dump()))),
          json["id_bound"]};
}

std::vector<Json> ReadLines(std::istream&& stream) {
  std::vector<Json> lines;
  for (std::string line; std::getline(stream, line);) lines.push_back(Json::parse(line));
  return lines;
}

std::map<std::string, Json> CasesByName(const Options& options) {
  std::map<std::string, Json> cases;
  for (const Json& json : ReadLines(std::ifstream(options.cases))) cases[json["name"]] = json;
  return cases;
}

std::string ReadFile(const std::filesystem::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

// Prints the path of a list of each case's artifacts. Lines that short stay whole in a shared pipe.
void Compile(const Options& options, const Target& target) {
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(options.seconds);
  WarmUp(target);
  const std::vector<Json> cases = ReadLines(std::ifstream(options.cases));
  for (size_t i = options.share; i < cases.size() && std::chrono::steady_clock::now() < deadline;
       i += options.shares) {
    const Case each = CaseOf(cases[i]);
    const std::string stem = options.folder / std::to_string(i);
    std::ofstream list(stem);
    try {
      int number = 0;
      for (Trial& trial : DrawTrials(each.graph, target, options.rivals, i)) {
        const std::string path = Format("{}.{}", stem, number++);
        std::ofstream(path, std::ios::binary)
            << SerializeArtifact(CompileScheduled(std::move(trial.program), target));
        list << Json{{"case", each.name}, {"schedules", trial.schedules}, {"path", path}} << '\n';
      }
    } catch (const Error& error) {
      std::cerr << each.name << ": " << error.what() << '\n';
    }
    list.close();
    std::cout << stem + '\n' << std::flush;
  }
}

void Time(const Options& options, const Target& target) {
  const std::map<std::string, Json> cases = CasesByName(options);
  Timer timer(target);
  for (std::string path; std::getline(std::cin, path);) {
    std::vector<Json> trials = ReadLines(std::ifstream(path));
    if (trials.empty()) continue;
    const Case each = CaseOf(cases.at(trials[0]["case"]));
    if (const auto other = options.beside / each.name; !options.beside.empty() && exists(other)) {
      trials.insert(trials.begin(),
                    Json{{"case", each.name}, {"schedules", nullptr}, {"path", other}});
    }
    timer.Prepare(SignatureOf(each.graph), each.id_bound);
    for (Json& trial : trials) {
      try {
        const auto [microseconds, agrees] = timer.Run(Kernel(ReadFile(trial["path"])));
        trial["microseconds"] = std::round(microseconds * 100) / 100;
        if (!agrees) trial["disagrees"] = true;
      } catch (const Error& error) {
        Fail(error.code(), "{}: {}", trial.dump(), error.what());
      }
      trial.erase("path");
      std::cout << trial << '\n';
    }
    std::cout.flush();
  }
}

// Adds today's counts to each time, and says which schedules the model would choose.
void Count(const Options& options, const Target& target) {
  const std::map<std::string, Json> cases = CasesByName(options);
  const std::span<const Weight> weights = WeightsOf(target);
  Json header = Json::array();
  for (const auto& [name, resource, value] : weights) header.push_back({name, resource, value});
  std::cout << header << '\n';
  std::optional<Case> each;
  for (std::string line; std::getline(std::cin, line);) {
    Json time = Json::parse(line);
    if (!each || time["case"] != each->name) {
      each = CaseOf(cases.at(time["case"]));
      time["choice"] = DrawTrials(each->graph, target, 0, 0)[0].schedules;
    }
    const auto trial =
        time["schedules"].is_null() ? std::nullopt : Replay(each->graph, target, time["schedules"]);
    for (const Counts& counts : trial ? trial->launches : std::vector<Counts>()) {
      time["launches"].push_back(std::vector(counts.begin(), counts.begin() + std::ssize(weights)));
    }
    std::cout << time << '\n';
  }
}

// Reads a graph, and writes its artifact.
void CompileSteered(const Options& options, const Target& target) {
  std::vector<KernelSchedule> schedules;
  std::ranges::transform(options.schedules, std::back_inserter(schedules), ParseSchedule);
  const std::string text = (std::ostringstream() << std::cin.rdbuf()).str();
  const Steering steering = options.seed ? DrawAtRandom(*options.seed) : Force(schedules);
  const Graph graph = std::get<Graph>(Canonicalize(ParseJson(text)));
  std::cout << SerializeArtifact(CompileScheduled(Schedule(graph, target, steering), target));
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) try {
  using namespace kiln::bench;
  Options options;
  CLI::App app("Times schedules, to fit the cost model.");
  app.require_subcommand(1)->fallthrough();
  app.add_option("--target", options.target, "Such as host or cuda:sm_90")->required();
  app.add_option("--cases", options.cases, "From cases.py")->check(CLI::ExistingFile);
  CLI::App* compile = app.add_subcommand("compile", "Write artifacts, and print where they are");
  compile->add_option("--folder", options.folder)->required()->check(CLI::ExistingDirectory);
  compile->add_option("--rivals", options.rivals, "Schedules to try besides the model's choice");
  compile->add_option("--share", options.share, "Which of the --shares of the cases to take");
  compile->add_option("--shares", options.shares);
  compile->add_option("--seconds", options.seconds, "Start no case after this");
  CLI::App* time = app.add_subcommand("time", "Read what compile printed, and print times");
  time->add_option("--beside", options.beside, "Another build's artifacts, each named as its case");
  app.add_subcommand("count", "Read times, and print them with the model's counts");
  CLI::App* force = app.add_subcommand("force", "Read one graph, and write its artifact");
  force->add_option("schedules", options.schedules,
                    "One for each kernel, as kiln explain prints them");
  force->add_option("--seed", options.seed, "Draw the schedules at random");
  CLI11_PARSE(app, argc, argv);
  const auto command = compile->parsed() ? Compile
                       : time->parsed()  ? Time
                       : force->parsed() ? CompileSteered
                                         : Count;
  command(options, kiln::ResolveTarget(options.target));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
