#include "kiln/graph/ops.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "kiln/base/error.h"

namespace kiln {
namespace {

struct AttributeInfo {
  std::string_view name;
  AttributeType type;
};

constexpr std::array<AttributeInfo, kAttributeCount> kAttributes = {{
    {"kind", AttributeType::kWord},         {"role", AttributeType::kWord},
    {"axis", AttributeType::kInteger},      {"axes", AttributeType::kIntegers},
    {"perm", AttributeType::kIntegers},     {"keepdim", AttributeType::kFlag},
    {"reverse", AttributeType::kFlag},      {"exclusive", AttributeType::kFlag},
    {"descending", AttributeType::kFlag},   {"start", AttributeType::kExtent},
    {"length", AttributeType::kExtent},     {"step", AttributeType::kInteger},
    {"dilation", AttributeType::kInteger},  {"shift", AttributeType::kInteger},
    {"diagonal", AttributeType::kInteger},  {"exponent", AttributeType::kInteger},
    {"pads", AttributeType::kPads},         {"mode", AttributeType::kWord},
    {"oob", AttributeType::kWord},          {"value", AttributeType::kNumber},
    {"min", AttributeType::kNumber},        {"max", AttributeType::kNumber},
    {"slot", AttributeType::kInteger},      {"index", AttributeType::kInteger},
    {"n_xs", AttributeType::kInteger},      {"bound", AttributeType::kExtent},
    {"emit", AttributeType::kWord},         {"early_exit", AttributeType::kFlag},
    {"dtype", AttributeType::kWord},        {"shape", AttributeType::kShape},
    {"n_carries", AttributeType::kInteger}, {"n_ys", AttributeType::kInteger},
    {"k", AttributeType::kExtent},          {"largest", AttributeType::kFlag},
}};

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

bool IsUpper(char letter) { return letter >= 'A' && letter <= 'Z'; }

std::string SnakeCase(std::string_view camel) {
  std::string snake;
  for (const char letter : camel) {
    if (IsUpper(letter) && !snake.empty()) snake += '_';
    snake += IsUpper(letter) ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return snake;
}

// The op that `name` most likely misspells, if any is close.
std::optional<Op> NearestOp(std::string_view name) {
  constexpr size_t kLongest = 40;
  const std::string wanted = SnakeCase(name.substr(0, kLongest));
  std::optional<Op> nearest;
  size_t least = 2 * (2 + wanted.size() / 4);
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    // In halves, so that "sum" is nearer to "sum_all" than to "sub".
    const bool is_stem = op.name.starts_with(wanted + "_");
    const size_t distance = is_stem ? 1 : 2 * EditDistance(wanted, op.name);
    if (distance < least) std::tie(least, nearest) = std::pair(distance, op.kind);
  }
  return nearest;
}

}  // namespace

std::optional<Op> FindOp(std::string_view name) {
  const auto ops = AllOps();
  const auto found = std::ranges::find(ops, name, &PrimitiveOpDescriptor::name);
  return found == ops.end() ? std::nullopt : std::optional(found->kind);
}

Op ParseOp(std::string_view name) {
  if (const auto op = FindOp(name)) return *op;
  if (name.starts_with("softmax")) {
    Invalid("unknown op {}; use 'fused' with the kind 'softmax_last_dim'", Quote(name));
  }
  if (const auto op = NearestOp(name)) {
    Invalid("unknown op {}; did you mean '{}'?", Quote(name), NameOf(*op));
  }
  Invalid("unknown op {}; `kiln ops` lists them", Quote(name));
}

Op ParseTag(std::string_view tag) {
  const auto op = FindOp(SnakeCase(tag));
  if (op && Describe(*op).has_tag && TagOf(*op) == tag) return *op;
  const auto nearest = NearestOp(tag);
  if (!nearest) Invalid("unknown tag {}; `kiln ops` lists them", Quote(tag));
  if (Describe(*nearest).has_tag) {
    Invalid("unknown tag {}; did you mean '{}'?", Quote(tag), TagOf(*nearest));
  }
  Invalid("unknown tag {}; the op '{}' has no tag and goes by its name", Quote(tag),
          NameOf(*nearest));
}

std::string TagOf(Op op) {
  std::string tag;
  char previous = '_';
  for (const char letter : NameOf(op)) {
    if (letter != '_') tag += previous == '_' ? static_cast<char>(letter - 'a' + 'A') : letter;
    previous = letter;
  }
  return tag;
}

std::optional<Attribute> FindAttribute(std::string_view name) {
  const auto found = std::ranges::find(kAttributes, name, &AttributeInfo::name);
  if (found == kAttributes.end()) return std::nullopt;
  return static_cast<Attribute>(found - kAttributes.begin());
}

AttributeType TypeOf(Attribute attribute) {
  return kAttributes[static_cast<size_t>(attribute)].type;
}

std::string_view NameOf(Op op) { return Describe(op).name; }

std::string_view NameOf(Attribute attribute) {
  return kAttributes[static_cast<size_t>(attribute)].name;
}

std::string_view NameOf(OpCategory category) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"Elementwise", "Analytic", "Structural", "Reduction",
                                       "Contraction", "Indexing", "Dynamic", "Host"});
  return kNames[static_cast<size_t>(category)];
}

std::string_view NameOf(DTypePolicy policy) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"SameAny", "SameNumeric", "SameFloat", "SameFloatOrComplex", "AbsToReal", "CompareToBool",
       "BoolSelect", "Convert", "Shape", "Constant"});
  return kNames[static_cast<size_t>(policy)];
}

}  // namespace kiln
