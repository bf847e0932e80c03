#include "kiln/graph/wire/region.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/context.h"
#include "kiln/graph/size_limits.h"
#include "kiln/graph/wire/byte_reader.h"
#include "kiln/graph/wire/kiss_ops.h"

namespace kiln {
namespace {

// A Bind, which has `input`, or an Op.
struct Record {
  std::optional<uint32_t> input;
  std::string_view op;
  bool is_root = false;
  std::string_view blob;
  std::vector<std::string_view> dtypes;  // What the roles say of the leading operands.
  std::vector<uint32_t> operands;
  std::optional<uint32_t> extract;
};

struct Region {
  size_t input_count = 0;
  std::vector<Record> records;
};

bool IsUtf8(std::string_view text) {
  constexpr uint32_t kLeastOfLength[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < text.size();) {
    const auto lead = static_cast<uint8_t>(text[at++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t code = lead & (0x7f >> length);
    for (int i = 1; i < length; ++i) {
      if (at == text.size() || (text[at] & 0xc0) != 0x80) return false;
      code = code << 6 | (text[at++] & 0x3f);
    }
    const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    if (code < kLeastOfLength[length] || code > 0x10ffff || is_surrogate) return false;
  }
  return true;
}

std::string_view ReadToken(ByteReader& bytes, std::string_view field) {
  const std::string_view token = bytes.ReadString<uint16_t>(field);
  if (!IsUtf8(token)) Invalid("{} is not UTF-8", field);
  return token;
}

Record ReadRecord(ByteReader& bytes, size_t position) {
  if (bytes.ReadCode(0, 1, "the kind") == 0) return {.input = bytes.Read<uint32_t>("the input")};
  Record record;
  record.op = ReadToken(bytes, "the op");
  record.is_root = bytes.ReadFlag("is_root");
  record.blob = bytes.ReadString<uint16_t>("the blob");
  record.dtypes.resize(bytes.ReadCount<uint16_t>(4, "the roles"));
  for (std::string_view& dtype : record.dtypes) {
    constexpr std::string_view kRoles[] = {"data", "cond", "index", "address"};
    const std::string_view role = ReadToken(bytes, "a role");
    InContext([] { return "role"; }, [&] { FindWord(role, kRoles); });
    dtype = ReadToken(bytes, "a role's dtype");
  }
  record.operands = bytes.ReadList<uint16_t, uint32_t>("the operands");
  if (record.dtypes.size() > record.operands.size()) {
    Invalid("it has {} roles for {} operands", record.dtypes.size(), record.operands.size());
  }
  for (const uint32_t operand : record.operands) {
    if (operand >= position) Invalid("operand {} is not an earlier node", operand);
  }
  return record;
}

void ReadExtract(ByteReader& bytes, std::vector<Record>& records) {
  size_t at = records.size() - 1;
  for (const uint16_t step : bytes.ReadList<uint16_t, uint16_t>("the path")) {
    if (step >= records[at].operands.size()) Invalid("node {} has no operand {}", at, step);
    at = records[at].operands[step];
  }
  if (records[at].input) Invalid("it reaches node {}, a Bind, which has no use for it", at);
  if (records[at].extract) Invalid("node {} has two extracts; use runtime_scalar", at);
  records[at].extract = bytes.Read<uint32_t>("the slot");
}

void CheckStructure(const Region& region) {
  const std::vector<Record>& records = region.records;
  if (!records.back().is_root) Invalid("the last node is not an Op marked as the root");
  if (region.input_count >= records.size()) {
    Invalid("{} nodes cannot bind {} inputs", records.size(), region.input_count);
  }
  std::vector<bool> used(records.size());
  std::vector<bool> bound(region.input_count);
  for (size_t at = records.size(); at-- > 0;) {
    const Record& record = records[at];
    if (at + 1 < records.size() && record.is_root) Invalid("node {} is a second root", at);
    if (!record.is_root && !used[at]) Invalid("node {} is unused", at);
    for (const uint32_t operand : record.operands) used[operand] = true;
    if (!record.input) continue;
    if (*record.input >= region.input_count) {
      Invalid("node {} binds input {}, but n_inputs is {}", at, *record.input, region.input_count);
    }
    bound[*record.input] = true;
  }
  const auto unbound = std::find(bound.begin(), bound.end(), false);
  if (unbound != bound.end()) Invalid("no node binds input {}", unbound - bound.begin());
}

Region ReadRegion(std::string_view text) {
  if (text.size() > kMaxProgramBytes) {
    Invalid("the region is larger than the limit of {} MiB", kMaxProgramBytes >> 20);
  }
  ByteReader bytes(text);
  if (bytes.Bytes(4, "the magic") != "KGRM") Invalid("not a region: it does not begin with KGRM");
  const auto version = bytes.Read<uint16_t>("the version");
  if (version != 1) Invalid("the region's version is {}, and only 1 is known", version);
  Region region{.input_count = bytes.Read<uint32_t>("n_inputs")};
  ReadToken(bytes, "ops_version");
  ReadToken(bytes, "classify_version");
  constexpr size_t kBindBytes = 5;
  const size_t count = bytes.ReadCount<uint32_t>(kBindBytes, "the nodes");
  if (count == 0) Invalid("the region has no nodes");
  if (count > kMaxNodes) Invalid("the region has more than {} nodes", kMaxNodes);
  for (size_t i = 0; i < count; ++i) {
    region.records.push_back(
        InContext([&] { return Format("node {}", i); }, [&] { return ReadRecord(bytes, i); }));
  }
  CheckStructure(region);
  const size_t extract_count = bytes.Read<uint16_t>("the extracts");
  for (size_t i = 0; i < extract_count; ++i) {
    InContext([&] { return Format("extract {}", i); }, [&] { ReadExtract(bytes, region.records); });
  }
  bytes.ExpectEnd();
  return region;
}

KissOperand DecodeRecord(const Record& record, const std::vector<KissOperand>& earlier,
                         GraphAssembler& assembler) {
  if (record.input) return {.value = ops::Value(assembler, *record.input)};
  KissCall call{record.op, record.blob, {}, record.extract, {assembler, 0}};
  for (const uint32_t operand : record.operands) call.operands.push_back(earlier[operand]);
  KissOperand result = DecodeKissOp(call);
  for (size_t i = 0; i < record.dtypes.size(); ++i) {
    const std::string_view stated = record.dtypes[i] == "bool" ? "u8" : record.dtypes[i];
    const std::string_view actual = NameOf(call.operands[i].value->dtype());
    if (stated != "*" && stated != actual) {
      Invalid("operand {} is {}, but its role says {}", i, actual, Quote(record.dtypes[i]));
    }
  }
  if (record.is_root && !result.value) Invalid("a leaf cannot be the root");
  return result;
}

void AddInputs(std::span<const TensorType> types, std::span<const std::string> symbols,
               GraphAssembler& assembler) {
  for (const std::string& symbol : symbols) assembler.symbols().Declare(symbol);
  for (const TensorType& type : types) {
    const std::string name = Format("in{}", assembler.size());
    InContext([&] { return "input " + name; }, [&] { assembler.AddInput({name, type}); });
  }
}

}  // namespace

size_t RegionInputCount(std::string_view bytes) { return ReadRegion(bytes).input_count; }

Graph DecodeRegion(std::string_view bytes, std::span<const TensorType> input_types,
                   std::span<const std::string> symbols) {
  const Region region = ReadRegion(bytes);
  if (region.input_count == 0) Invalid("the region has no input, so its leaves have no dtype");
  if (input_types.size() != region.input_count) {
    Invalid("the region has {} inputs, but {} are given", region.input_count, input_types.size());
  }
  GraphAssembler assembler;
  AddInputs(input_types, symbols, assembler);
  std::vector<KissOperand> results;
  for (const Record& record : region.records) {
    const auto place = [&] { return Format("node {} ({})", results.size(), Quote(record.op)); };
    results.push_back(InContext(place, [&] { return DecodeRecord(record, results, assembler); }));
  }
  const ValueId output = assembler.Named(results.back().value->id(), "out0");
  return std::move(assembler).Finish({output});
}

}  // namespace kiln
