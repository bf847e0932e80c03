#pragma once

#include <string>
#include <vector>

#include "kiln/cli/flags.h"
#include "kiln/client/recording.h"
#include "kiln/graph/program.h"
#include "kiln/runtime/array.h"

namespace kiln::cli {

// The files that `--input NAME=FILE.npy` names.
class InputFiles {
 public:
  void Declare(Flags& flags);

  // For ReadProgramFile: a region takes its types from the files' headers.
  InputTypeLookup TypeLookup() const;

  // Only a recording has a target of its own. Any other graph gets this host's.
  Recording ReadGraphOrRecording(const std::string& path) const;

  // One array for each input, in the signature's order. Any other file is refused.
  std::vector<Array> Read(const ProgramSignature& signature) const;

  // Every file that a command reads.
  std::vector<std::string> PathsWith(std::vector<std::string> graphs) const;

 private:
  std::vector<std::string> arguments_;
};

}  // namespace kiln::cli
