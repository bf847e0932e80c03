// One libFuzzer program for all the readers: KILN_FUZZ_TARGET picks one. A reader may refuse its
// input, but must not crash, leak or report a bug, and what it accepts must survive a round trip.

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/gradient.h"
#include "kiln/graph/program.h"
#include "kiln/graph/wire/byte_reader.h"
#include "kiln/graph/wire/fuel.h"
#include "kiln/graph/wire/region.h"
#include "kiln/proto/convert.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/npy.h"
#include "kiln/v1/graph.pb.h"
#include "tests/fuzz/seeds.h"

namespace kiln::test {
namespace {

template <typename Reader>
auto Accepted(const Reader& read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalid && error.code() != ErrorCode::kIncompatible) throw;
    KILN_CHECK(std::string_view(error.what()).find('\n') == std::string_view::npos);
    return std::nullopt;
  }
}

void Exercise(const std::optional<Program>& program) {
  if (!program) return;
  const Program canonical = Canonicalize(*program);
  const Digest hash = HashCanonical(canonical);
  KILN_CHECK(Hash(canonical) == hash);
  v1::Program message;
  ToProto(canonical, &message);
  KILN_CHECK(Hash(FromProto(message)) == hash);
  ParseJson(ToJson(*program));

  const ProgramSignature signature = SignatureOf(*program);
  if (signature.inputs.empty()) return;
  Accepted([&] { return Gradient(*program, {&signature.inputs[0].name, 1}); });
}

// One byte: the dtype in its low half, and the rank in its high half.
TensorType ReadType(ByteReader& bytes) {
  const auto code = bytes.Read<uint8_t>("a type");
  return {static_cast<DType>(code % 16), Shape(code / 16 % 9, 4)};
}

// An op, a count of operands, their types, a byte of side fields, and the blob.
Program ReadBlob(std::string_view input) {
  ByteReader bytes(input);
  const Op tag = ParseTag(TagOf(static_cast<Op>(bytes.ReadCode(0, kOpCount - 1, "the tag"))));
  GraphAssembler graph;
  std::vector<ValueId> operands(bytes.ReadCode(0, 3, "the operands"));
  for (ValueId& operand : operands) operand = graph.AddInput({.type = ReadType(bytes)});
  const auto flags = bytes.Read<uint8_t>("the side fields");
  AttributeSpec side;
  if (flags & 16) side.dtype = static_cast<DType>(flags % 16);
  if (flags & 32) side.shape = Shape(flags % 4, 4);
  if (flags & 64) side.slot = flags % 4;
  if (flags & 128) side.step = flags % 4;
  const ValueId result =
      AddFuelNode(graph, tag, operands, bytes.Bytes(bytes.remaining(), "the blob"), side);
  return std::move(graph).Finish({result});
}

// Three types, which the inputs take in turn, and the region.
Program ReadTypedRegion(std::string_view input) {
  ByteReader bytes(input);
  const TensorType choices[] = {ReadType(bytes), ReadType(bytes), ReadType(bytes)};
  const std::string_view region = bytes.Bytes(bytes.remaining(), "the region");
  std::vector<TensorType> types(RegionInputCount(region));
  for (size_t i = 0; i < types.size(); ++i) types[i] = choices[i % 3];
  return ParseRegion(region, types);
}

Program ReadMessage(std::string_view input) {
  v1::Program message;
  if (!message.ParseFromString(input)) Invalid("not a message");
  return FromProto(message);
}

template <Program (*read)(std::string_view)>
void FuzzProgram(std::string_view input) {
  Exercise(Accepted([&] { return read(input); }));
}

void FuzzNpy(std::string_view input) {
  std::stringstream file{std::string(input)};
  const auto array = Accepted([&] { return ReadNpy(file, static_cast<DType>(input.size() % 16)); });
  if (!array) return;
  std::stringstream copy;
  WriteNpy(copy, *array);
  const Array again = ReadNpy(copy, array->dtype());
  KILN_CHECK(again.shape() == array->shape() && std::ranges::equal(again.bytes(), array->bytes()));
}

void FuzzArtifact(std::string_view input) {
  const auto artifact = Accepted([&] { return ParseArtifact(input); });
  if (!artifact) return;
  const std::string bytes = SerializeArtifact(*artifact);
  KILN_CHECK(SerializeArtifact(ParseArtifact(bytes)) == bytes);
}

void (*fuzz)(std::string_view) = nullptr;

void Choose(std::string_view target) {
  const std::map<std::string_view, decltype(fuzz)> targets = {
      {"blob", FuzzProgram<ReadBlob>},
      {"region", FuzzProgram<ReadTypedRegion>},
      {"json", FuzzProgram<ParseJson>},
      {"proto", FuzzProgram<ReadMessage>},
      {"npy", FuzzNpy},
      {"artifact", FuzzArtifact}};
  if (!targets.contains(target)) {
    std::fputs("set KILN_FUZZ_TARGET to blob, region, json, proto, npy or artifact\n", stderr);
    std::exit(2);
  }
  fuzz = targets.at(target);
}

void WriteSeeds(std::string_view target, const std::filesystem::path& folder) {
  int serial = 0;
  for (const std::string& seed : SeedsFor(target))
    std::ofstream(folder / Format("seed-{}", serial++), std::ios::binary) << seed;
}

}  // namespace
}  // namespace kiln::test

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* target = std::getenv("KILN_FUZZ_TARGET");
  kiln::test::Choose(target ? target : "");
  if (const char* folder = std::getenv("KILN_FUZZ_SEEDS")) kiln::test::WriteSeeds(target, folder);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kiln::test::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
