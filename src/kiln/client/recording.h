#pragma once

#include <string>
#include <string_view>

#include "kiln/base/target.h"
#include "kiln/graph/program.h"

// A recording is a v1::CompileRequest in a file. Unlike JSON, it keeps the strides and the target,
// so compiling it again gives the very key that the job will ask for.
namespace kiln {

inline constexpr std::string_view kRecordingExtension = ".kreq";

struct Recording {
  Program program;
  Target target;
};

// Writes the canonical form, unless the folder has it. Many processes may share a folder.
void Record(const std::string& folder, const Program& program, const Target& target);

Recording ReadRecording(const std::string& path);

// Reads a serialized v1::Program.
Program ParseProtobuf(std::string_view bytes);

}  // namespace kiln
