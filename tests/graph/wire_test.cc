#include "kiln/graph/builder.h"
#include "kiln/proto/convert.h"
#include "kiln/v1/graph.pb.h"
#include "tests/graph/random_graph.h"
#include "tests/graph/support.h"
#include "tests/graph/wire_bytes.h"

namespace kiln::test {
namespace {

const std::vector<TensorType> kMatrices(2, {kF32, {2, 3}});

Graph ParseWire(std::string_view tag, const std::string& blob, std::string_view rest) {
  return Parse(Format("{{'name': 'y', 'tag': '{}', 'blob': '{}', {}}}", tag, Hex(blob), rest));
}

template <typename Formula>
std::string HashOfFormula(const std::vector<TensorType>& types, const Formula& formula) {
  GraphBuilder g;
  std::vector<ops::Value> in;
  in.reserve(types.size());
  for (const auto& [dtype, shape] : types)
    in.push_back(g.Input(Format("x{}", in.size()), dtype, {shape.begin(), shape.end()}));
  g.Output("y", formula(g, in));
  return HashOf(g.Build());
}

TEST_CASE("a blob with side fields means what the plain node does") {
  CHECK(HashOf(ParseWire("Const", FuelBlob(uint64_t{0x3dcccccd}), "'dtype': 'f32'")) ==
        HashOf("{'name': 'y', 'op': 'const', 'value': 0.1, 'dtype': 'f32'}"));
  CHECK(HashOf(ParseWire("Const", FuelBlob(uint64_t{0xfe}), "'dtype': 'i8'")) ==
        HashOf("{'name': 'y', 'op': 'const', 'value': -2, 'dtype': 'i8'}"));
  CHECK(HashOf(ParseWire("Reshape", FuelBlob(2U, int64_t{3}, int64_t{7}),
                         "'inputs': ['x'], 'shape': [3, 'n']")) ==
        HashOf("{'name': 'y', 'op': 'reshape', 'inputs': ['x'], 'shape': [3, -1]}"));
  CHECK(HashOf(ParseWire("Cast", FuelBlob(4U, "bool"), "'inputs': ['i']")) == HashOf(R"(
      {'name': 'z', 'op': 'const', 'value': 0, 'dtype': 'i64'},
      {'name': 'y', 'op': 'ne', 'inputs': ['i', 'z']})"));
}

TEST_CASE("an open slot is read in the compute type") {
  CHECK(HashOf(ParseWire("MulScalar", FuelBlob(0U), "'inputs': ['h'], 'slot': 1")) == HashOf(R"(
      {'name': 'w', 'op': 'cast', 'inputs': ['h'], 'dtype': 'f32'},
      {'name': 's', 'op': 'runtime_scalar', 'slot': 1, 'dtype': 'f32'},
      {'name': 'p', 'op': 'mul', 'inputs': ['w', 's']},
      {'name': 'y', 'op': 'cast', 'inputs': ['p'], 'dtype': 'bf16'})"));
}

TEST_CASE("a bad blob is refused with its cause") {
  const auto refusal = [](std::string_view tag, const std::string& blob,
                          std::string_view side = "") {
    return Refusal([&] { ParseWire(tag, blob, Format("'inputs': ['a']{}", side)); });
  };
  CHECK_THAT(refusal("Neg", FuelBlob() + "x"), ContainsSubstring("prefix"));
  CHECK_THAT(refusal("Neg", FuelBlob("x")), ContainsSubstring("left over"));
  CHECK_THAT(refusal("SumDim", FuelBlob(int64_t{0})), ContainsSubstring("keepdim"));
  CHECK_THAT(refusal("SumDim", FuelBlob(int64_t{0}, "\2")), ContainsSubstring("keepdim is 2"));
  CHECK_THAT(refusal("Reshape", FuelBlob(UINT32_MAX)), ContainsSubstring("4294967295 entries"));
  CHECK_THAT(refusal("Reshape", FuelBlob(1U, int64_t{-1})), ContainsSubstring("negative"));
  CHECK_THAT(refusal("Reshape", FuelBlob(1U, int64_t{6}), ", 'shape': [5]"),
             ContainsSubstring("side field says 5"));
  CHECK_THAT(refusal("Flip", FuelBlob(int64_t{0}), ", 'axis': 0"),
             ContainsSubstring("not a side field"));
  CHECK_THAT(refusal("Sort", FuelBlob()), ContainsSubstring("has no tag"));
}

TEST_CASE("a region hashes alike however its nodes are shared, ordered and commuted") {
  RandomGraphs random(4);
  struct Step {
    std::string_view op;
    size_t a;
    size_t b;
  };
  for (int trial = 0; trial < 200; ++trial) {
    // Each step reads the one before it, so that all are used.
    std::vector<Step> steps = {{}, {}, {"sub", 0, 1}};
    while (steps.size() < 9) {
      constexpr std::string_view kOps[] = {"add", "mul", "div", "max_prop", "cmp_lt"};
      steps.push_back({kOps[random.Below(5)], steps.size() - 1, random.Below(steps.size())});
    }
    RegionWriter shared(2);
    shared.Bind(0);
    shared.Bind(1);
    for (const auto& [op, a, b] : std::span(steps).subspan(2))
      shared.Apply(op, {static_cast<uint32_t>(a), static_cast<uint32_t>(b)});

    RegionWriter tree(2);
    const std::function<uint32_t(size_t)> write = [&](size_t at) {
      if (at < 2) return tree.Bind(at);
      std::vector operands = {0U, write(steps[at].b)};
      operands[0] = write(steps[at].a);
      const bool commutes = steps[at].op == "add" || steps[at].op == "mul";
      if (commutes && random.Below(2) == 0) std::swap(operands[0], operands[1]);
      return tree.Apply(steps[at].op, operands, "", {"data", "*"});
    };
    write(steps.size() - 1);
    REQUIRE(HashOf(ParseRegion(tree.Finish(), kMatrices)) ==
            HashOf(ParseRegion(shared.Finish(), kMatrices)));
  }
}

TEST_CASE("every code for the same axes gives the same reduction") {
  for (const std::string& blob :
       {Bytes("\1", uint16_t{0xfffe}, "\1"), Bytes("\1", uint16_t{2}, "\1"),
        Bytes("\1", uint16_t{2}, "\1\3\2")}) {
    RegionWriter region(1);
    region.Apply("reduce", {region.Bind(0)}, blob);
    CHECK(HashOf(ParseRegion(region.Finish(), {kMatrices.data(), 1})) ==
          HashOfFormula({kMatrices[0]}, [](auto&, auto in) { return Sum(in[0], 1, kKeepDim); }));
  }
}

TEST_CASE("a leaf is typed at each use, and an extract gives a missing operand") {
  RegionWriter region(2);
  const uint32_t scalar = region.Apply("runtime_scalar", {}, Bytes(0U));
  const uint32_t condition = region.Apply("sub", {scalar, region.Bind(0)});
  region.Apply("select", {condition, scalar, region.Apply("mul", {region.Bind(1)})});
  region.Extract({2}, 1);
  const std::vector<TensorType> types = {{kI32, {3}}, {kF64, {3}}};
  CHECK(HashOf(ParseRegion(region.Finish(), types)) == HashOfFormula(types, [](auto& g, auto in) {
          return Where(Ne(g.RuntimeScalar(0, kI32) - in[0], 0), g.RuntimeScalar(0, kF64),
                       in[1] * g.RuntimeScalar(1, kF64));
        }));
  region.Extract({2}, 2);
  CHECK_THAT(Refusal([&] { ParseRegion(region.Finish(), types); }),
             ContainsSubstring("two extracts"));
}

TEST_CASE("a region cut anywhere is refused") {
  RegionWriter writer(2);
  writer.Apply("rms_norm", {writer.Bind(0), writer.Bind(1)}, "\1", {"data", "f32"});
  writer.Extract({}, 0);
  const std::string region = writer.Finish();
  CHECK(ParseRegion(region, kMatrices).demands.scalar_count == 1);
  for (size_t size = 0; size < region.size(); ++size) {
    CHECK_THAT(Refusal([&] { ParseRegion(region.substr(0, size), kMatrices); }),
               ContainsSubstring("too short"));
  }
}

TEST_CASE("a Protobuf node travels by tag or by name") {
  v1::Program program;
  v1::Graph& graph = *program.mutable_graph();
  v1::TensorType& type = *graph.add_inputs()->mutable_type();
  type.set_dtype(v1::DTYPE_BF16);
  type.add_shape()->set_constant(3);
  v1::Node& scaled = *graph.add_nodes();
  scaled.set_tag("MulScalar");
  scaled.set_blob(FuelBlob(0U));
  scaled.mutable_attributes()->set_slot(0);
  scaled.add_operands(0);
  v1::Node& scan = *graph.add_nodes();
  scan.set_op("prefix_scan");
  scan.add_operands(1);
  scan.mutable_attributes()->set_axis(-1);
  scan.mutable_attributes()->set_scan_kind(v1::SCAN_KIND_CUMMAX);
  graph.add_outputs(2);
  CHECK(HashOf(FromProto(program)) == HashOfFormula({{kBF16, {3}}}, [](auto& g, auto in) {
          return PrefixScan(ScanKind::kCummax, Cast(Widen(in[0]) * g.RuntimeScalar(0, kF32), kBF16),
                            0);
        }));

  const auto refusal = [&] { return Refusal([&] { FromProto(program); }); };
  scan.mutable_attributes()->set_scan_kind(static_cast<v1::ScanKind>(5));
  CHECK_THAT(refusal(), ContainsSubstring("scan_kind has the unknown code 5"));
  scan.mutable_attributes()->set_fold_kind(v1::FOLD_KIND_ADD);
  CHECK_THAT(refusal(), ContainsSubstring("another op"));
  scan.set_operands(0, 2);
  CHECK_THAT(refusal(), ContainsSubstring("value 2 is not an input or an earlier node"));
}

}  // namespace
}  // namespace kiln::test
