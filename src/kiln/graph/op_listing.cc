#include "kiln/graph/op_listing.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "kiln/base/format.h"
#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/ops.h"

namespace kiln {
namespace {

std::string Arity(const PrimitiveOpDescriptor& op) {
  if (op.max_inputs == kVariadic) return Format("{}+", op.min_inputs);
  if (op.max_inputs == op.min_inputs) return Format("{}", op.min_inputs);
  return Format("{}-{}", op.min_inputs, op.max_inputs);
}

// The optional ones stand in brackets.
std::string AttributeList(const PrimitiveOpDescriptor& op) {
  std::string text;
  for (const std::string_view name : NamesIn(op.required)) text += Format(" {}", name);
  for (const std::string_view name : NamesIn(op.optional)) text += Format(" [{}]", name);
  return text.erase(0, 1);
}

std::string Code(const std::string& text) { return text.empty() ? "" : '`' + text + '`'; }

std::string MarkdownTable(OpCategory category) {
  std::string text = Format(
      "\n## {}\n\n| Op | Tag | Operands | Dtypes | Attributes | Result "
      "|\n|---|---|---|---|---|---|\n",
      NameOf(category));
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    if (op.category != category) continue;
    text += Format("| `{}` | {} | {} | {} | {} | {} |\n", op.name, op.has_tag ? TagOf(op.kind) : "",
                   Arity(op), ToString(op.dtypes), Code(AttributeList(op)), op.summary);
  }
  return text;
}

}  // namespace

std::string OpsAsText() {
  const auto row = [](const auto&... cells) {
    std::string line = Format("{:21} {:18} {:12} {:9} {:15} {}", cells...);
    return line.erase(line.find_last_not_of(' ') + 1) + '\n';
  };
  std::string text = row("OP", "TAG", "CATEGORY", "OPERANDS", "DTYPES", "ATTRIBUTES");
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    text += row(op.name, op.has_tag ? TagOf(op.kind) : "-", NameOf(op.category), Arity(op),
                ToString(op.dtypes), AttributeList(op));
  }
  return text;
}

std::string OpsAsJson() {
  using Json = nlohmann::ordered_json;
  Json list = Json::array();
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    list.push_back({
        {"kind", static_cast<int>(op.kind)},
        {"name", op.name},
        {"tag", op.has_tag ? Json(TagOf(op.kind)) : Json()},
        {"category", NameOf(op.category)},
        {"dtype_policy", NameOf(op.dtype_policy)},
        {"min_inputs", op.min_inputs},
        {"max_inputs", op.max_inputs},
        {"host_only", op.host_only},
        {"dtypes", NamesIn(op.dtypes)},
        {"required_attributes", NamesIn(op.required)},
        {"optional_attributes", NamesIn(op.optional)},
        {"summary", op.summary},
    });
  }
  return list.dump(2) + '\n';
}

std::string OpsAsMarkdown() {
  std::string text = R"(# Op reference

<!-- Written by `kiln ops --markdown`. Edit src/kiln/graph/op_table.cc instead. -->

One operand is called x, and two are a and b. Attributes in brackets are optional. An op with a tag
also has a [wire form](wire-format.md). The [graph format](graph-format.md) has the attributes'
defaults, and the rules for shapes, special values and accuracy.
)";
  for (int category = 0; category <= static_cast<int>(OpCategory::kHost); ++category) {
    text += MarkdownTable(static_cast<OpCategory>(category));
  }
  return text;
}

}  // namespace kiln
