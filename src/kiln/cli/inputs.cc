#include "kiln/cli/inputs.h"

#include <algorithm>
#include <map>

#include "kiln/base/error.h"
#include "kiln/runtime/npy.h"

namespace kiln::cli {
namespace {

using PathsByName = std::map<std::string, std::string>;

PathsByName Split(const std::vector<std::string>& arguments) {
  PathsByName paths;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos) Invalid("--input {} is not NAME=FILE.npy", Quote(argument));
    const std::string name = argument.substr(0, equals);
    if (!paths.emplace(name, argument.substr(equals + 1)).second) {
      Invalid("--input names {} twice", Quote(name));
    }
  }
  return paths;
}

const std::string& PathOf(const PathsByName& paths, const std::string& name) {
  const auto found = paths.find(name);
  if (found == paths.end()) {
    Invalid("input {} has no file: give it with --input NAME=FILE.npy", Quote(name));
  }
  return found->second;
}

}  // namespace

void InputFiles::Declare(Flags& flags) {
  flags.Option("--input", "NAME=FILE.npy", arguments_,
               "An input tensor, once for each input. A region takes its types from these");
}

InputTypeLookup InputFiles::TypeLookup() const {
  return [paths = Split(arguments_)](const std::string& name) {
    const NpyHeader header = ReadNpyHeader(PathOf(paths, name));
    return TensorType{header.dtype, Shape(header.shape.begin(), header.shape.end())};
  };
}

std::vector<std::string> InputFiles::PathsWith(std::vector<std::string> graphs) const {
  for (const auto& [name, path] : Split(arguments_)) graphs.push_back(path);
  return graphs;
}

Recording InputFiles::ReadGraphOrRecording(const std::string& path) const {
  if (path.ends_with(kRecordingExtension)) return ReadRecording(path);
  return {ReadProgramFile(path, TypeLookup()), Target::Host()};
}

std::vector<Array> InputFiles::Read(const ProgramSignature& signature) const {
  const PathsByName paths = Split(arguments_);
  PathsByName unused = paths;
  for (const auto& input : signature.inputs) unused.erase(input.name);
  if (!unused.empty()) {
    const auto missing = std::ranges::find_if(
        signature.inputs, [&](const auto& input) { return !paths.contains(input.name); });
    Invalid("--input names {}, which is not an input of the graph; {}",
            Quote(unused.begin()->first),
            missing == signature.inputs.end() ? "leave it out"
                                              : Format("did you mean {}?", Quote(missing->name)));
  }
  std::vector<Array> arrays;
  for (const auto& [name, type] : signature.inputs) {
    const std::string& path = PathOf(paths, name);
    const Array& array = arrays.emplace_back(ReadNpy(path, type.dtype));
    if (array.dtype() != type.dtype || array.shape().size() != type.shape.size()) {
      Invalid("{}: the file holds {} {}, but input {} is {} {}", path, NameOf(array.dtype()),
              ListToString(array.shape()), Quote(name), NameOf(type.dtype),
              ToString(type.shape, signature.symbols));
    }
  }
  return arrays;
}

}  // namespace kiln::cli
