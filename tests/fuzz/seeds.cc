#include "tests/fuzz/seeds.h"

#include "kiln/graph/program.h"
#include "kiln/proto/convert.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/graph.pb.h"
#include "tests/graph/random_graph.h"
#include "tests/graph/wire_bytes.h"

namespace kiln::test {
namespace {

using Seeds = std::vector<std::string>;

// Types as fuzz.cc reads them.
constexpr uint8_t kMatrix = 0x21;
constexpr uint8_t kImages = 0x41;
constexpr uint8_t kIndices = 0x19;
constexpr uint8_t kZero = 0;

Seeds BlobSeeds() {
  constexpr int64_t kOne = 1;
  const Seeds blobs = {FuelBlob(),
                       FuelBlob(kOne),
                       FuelBlob(kOne, kZero),
                       FuelBlob(kOne, kOne),
                       FuelBlob(1U, 2.0),
                       FuelBlob(2U, 1U, 0U),
                       FuelBlob(0U, kOne, kOne),
                       FuelBlob(3U, "f16"),
                       FuelBlob(2U, kOne, kOne, kOne, kOne, kZero, 0.5)};
  Seeds seeds;
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    const std::string head = Bytes(static_cast<uint8_t>(op.kind), op.min_inputs,
                                   std::string(op.min_inputs, kMatrix), kZero);
    for (const std::string& blob : blobs) seeds.push_back(head + blob);
  }
  return seeds;
}

Seeds RegionSeeds() {
  const std::string twos = Bytes(uint8_t{2}, 2U, 2U);
  const std::string ones = Bytes(uint8_t{2}, 1U, 1U);
  const std::string windows = twos + ones + ones + ones;
  const std::tuple<std::string_view, uint32_t, std::string> calls[] = {
      {"add", 2, ""},
      {"select", 3, ""},
      {"matmul", 2, ""},
      {"sinh", 1, ""},
      {"logsumexp", 1, ""},
      {"any", 1, "\xff\xff\1"},
      {"reduce", 1, "\1\xfe\xff\1\4\1"},
      {"prefix_scan", 1, "\2\xfe\xff\2"},
      {"reduce_var", 1, "\xff\xff\1\1"},
      {"softmax", 1, "\1"},
      {"layer_norm", 3, "\3"},
      {"sort_network", 1, "\1\2\1"},
      {"gather", 3, "\1\1\2\3"},
      {"scatter", 3, "\1\3\1\2\3"},
      {"avg_pool", 1, windows + '\0'},
      {"max_pool", 1, windows},
      {"im2col", 1, windows + '\2'}};
  Seeds seeds;
  for (const auto& [op, arity, blob] : calls) {
    RegionWriter region(arity);
    std::vector<uint32_t> operands;
    while (operands.size() < arity) operands.push_back(region.Bind(operands.size()));
    const uint32_t scaled =
        region.Apply("mul", {region.Apply(op, operands, blob, {"data", "f32"})});
    region.Apply("sub", {scaled, region.Apply("const", {}, Bytes(uint64_t{0}))});
    region.Extract({0}, 1);
    const bool indexed = op == "gather" || op == "scatter";
    seeds.push_back(Bytes(kImages, kImages, indexed ? kIndices : kImages, region.Finish()));
  }
  return seeds;
}

Seeds ProgramSeeds(bool as_json) {
  std::vector<Program> programs = {ParseJson(R"({
      "inputs": [{"name": "x", "dtype": "c128", "shape": ["events"]}],
      "instructions": [{"op": "cached", "slot": 0}, {"op": "parameter", "index": 0},
        {"op": "binary", "fn": "add", "lhs": 0, "rhs": 1}, {"op": "vector", "elements": [2]},
        {"op": "matrix", "rows": 1, "cols": 1, "elements": [0]},
        {"op": "solve", "matrix": 4, "rhs": 3}, {"op": "component", "input": 5, "index": 0}],
      "outputs": [{"name": "nll", "value": 6, "reduce": "nll", "gradient": [0]}]})")};
  RandomGraphs random(0);
  while (programs.size() < 150) programs.emplace_back(random.Next(4));
  Seeds seeds;
  for (const Program& program : programs) {
    v1::Program message;
    ToProto(program, &message);
    seeds.push_back(as_json ? ToJson(program) : message.SerializeAsString());
  }
  return seeds;
}

Seeds NpySeeds() {
  Seeds seeds;
  for (const std::string_view code : {"<f4", ">c8", "|b1", "<V2", ">i8"}) {
    for (const std::string_view fortran : {"False", "True"}) {
      const std::string header =
          Format("{{'descr': '{}', 'fortran_order': {}, 'shape': (2, 3), }}\n", code, fortran);
      const std::string data(6 * (code.back() - '0'), '\1');
      seeds.push_back(Bytes("\x93NUMPY\1", kZero, Counted<uint16_t>(header), data));
      seeds.push_back(Bytes("\x93NUMPY\3", kZero, Counted<uint32_t>(header), data));
    }
  }
  return seeds;
}

Seeds ArtifactSeeds() {
  using enum Argument::Kind;
  Artifact artifact;
  artifact.host = {.bytes = std::string(16, '\xc3'), .entries = {0}, .imports = {{"expf", 8}}};
  Plan& plan = artifact.plan;
  plan.symbol_count = 1;
  plan.formulas = {{Formula::Op::kConstant, 4}, {Formula::Op::kMul, 0, 1}};
  plan.requirements = {{2, "a bound"}};
  plan.inputs = plan.outputs = {{.dtype = kF32, .shape = {0}, .alignment = 4}};
  plan.scalar_count = 1;
  plan.scalars = {{0, kF32}};
  plan.faults = {"a fault"};
  plan.aliases = {{0, 0}};
  plan.steps = {{.kind = Step::Kind::kZero, .count = 2, .arguments = {{kOutput, 0}}},
                {.kind = Step::Kind::kRepeat, .count = 1, .body_steps = 1},
                {.count = 0, .arguments = {{kInput, 0}, {kScalar, 0}, {kIteration, 0}}}};
  Seeds seeds = {SerializeArtifact(artifact)};
  artifact.target = Target::Parse("cuda:sm_90");
  artifact.host = {};
  artifact.cuda_modules = {{"cubin", "ptx"}};
  artifact.cuda_kernels = {{0, "k0", 128, 0}};
  seeds.push_back(SerializeArtifact(artifact));
  for (const std::string& seed : seeds) ParseArtifact(seed);
  return seeds;
}

}  // namespace

std::vector<std::string> SeedsFor(std::string_view target) {
  if (target == "blob") return BlobSeeds();
  if (target == "region") return RegionSeeds();
  if (target == "npy") return NpySeeds();
  if (target == "artifact") return ArtifactSeeds();
  return ProgramSeeds(target == "json");
}

}  // namespace kiln::test
