#include "kiln/client/recording.h"

#include <filesystem>
#include <fstream>
#include <random>

#include "kiln/base/error.h"
#include "kiln/cache/entry.h"
#include "kiln/graph/size_limits.h"
#include "kiln/proto/convert.h"
#include "kiln/rpc/wire.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln {

namespace fs = std::filesystem;

void Record(const std::string& folder, const Program& program, const Target& target) {
  const Program canonical = Canonicalize(program);
  const std::string name = ToHex(KeyParts{HashCanonical(canonical), target}.ToKey()).substr(0, 32);
  const fs::path path = fs::path(folder) / Format("{}{}", name, kRecordingExtension);
  std::error_code failure;
  if (fs::exists(path, failure)) return;

  v1::CompileRequest request;
  ToProto(canonical, request.mutable_program());
  request.set_target(target.ToString());
  fs::create_directories(folder, failure);
  const fs::path partial = Format("{}.{:x}.partial", path.string(), std::random_device()());
  std::ofstream file(partial, std::ios::binary);
  file << request.SerializeAsString();
  file.close();
  if (file) fs::rename(partial, path, failure);
  if (!file || failure) {
    fs::remove(partial, failure);
    Fail(ErrorCode::kUnavailable, "cannot write to {}", Quote(folder));
  }
}

Recording ReadRecording(const std::string& path) {
  try {
    std::error_code failure;
    const uintmax_t size = fs::file_size(path, failure);
    if (failure) Invalid("cannot read it: {}", failure.message());
    if (size > kMaxProgramBytes) Invalid("it is past the limit of {} MiB", kMaxProgramBytes >> 20);
    std::string bytes(size, '\0');
    std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
    v1::CompileRequest request;
    rpc::ParseWithinLimits(bytes, request);
    return {FromProto(request.program()), Target::Parse(request.target())};
  } catch (const Error& error) {
    Fail(error.code(), "{}: {}", Quote(path), error.what());
  }
}

Program ParseProtobuf(std::string_view bytes) {
  v1::Program message;
  rpc::ParseWithinLimits(bytes, message);
  return FromProto(message);
}

}  // namespace kiln
