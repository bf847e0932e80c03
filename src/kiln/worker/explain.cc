#include "kiln/worker/explain.h"

#include <algorithm>
#include <sstream>

#include "kiln/base/error.h"
#include "kiln/cache/entry.h"
#include "kiln/jit/toolchain/fingerprint.h"

namespace kiln {
namespace {

using Lines = std::vector<std::string>;

constexpr size_t kDifferingLinesShown = 12;

Lines SplitLines(const std::string& text) {
  Lines lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string Indent(const Lines& lines, std::string_view margin) {
  std::string text;
  for (const std::string& line : lines) text += Format("{}{}\n", margin, line);
  return text;
}

// Its JSON, and the strides that JSON leaves out.
Lines Listing(const Program& program) {
  Lines lines = SplitLines(ToJson(program));
  const auto add_strides = [&](const auto& form) {
    for (const Input& input : form.inputs) {
      if (input.strides.empty()) continue;
      lines.push_back(
          Format("strides of {}: {}", input.name, ToString(input.strides, form.symbols)));
    }
  };
  std::visit(add_strides, program);
  return lines;
}

std::string DescribeKey(const Program& program, const Target& target) {
  KeyParts parts{HashCanonical(program), target};
  std::string key = "unknown";
  try {
    parts.fingerprint = Fingerprint(target.kind);
    key = ToHex(parts.ToKey());
  } catch (const Error& error) {
    parts.fingerprint = error.what();
  }
  return Format("key {}\n  graph     {}\n  target    {}\n  compiler  {}\n", key, ToHex(parts.graph),
                target.ToString(), parts.fingerprint);
}

std::string DescribeKernel(size_t number, const ExplainedKernel& kernel, const Program& program,
                           std::span<const std::string> symbols) {
  const KernelSummary& summary = kernel.summary;
  std::string text = Format("kernel {}: {}\n  moves {} bytes\n", number, summary.schedule,
                            summary.bytes.ToString(symbols));
  text +=
      Format("  is named {}, and has {} tasks\n", summary.name, summary.tasks.ToString(symbols));
  if (!summary.condition.empty()) text += Format("  runs if {}\n", summary.condition);
  if (summary.microseconds > 0 && summary.bytes.IsConstant()) {
    text += Format("  takes about {:.1f} us\n", summary.microseconds);
  }
  if (const Graph* graph = std::get_if<Graph>(&program); graph && !summary.nodes.empty()) {
    text += "  computes";
    for (const ValueId value : summary.nodes) text += " " + graph->NameOf(value);
    text += "\n";
  }
  if (!kernel.ir.empty()) text += "  IR\n" + Indent(SplitLines(kernel.ir), "    ");
  if (!kernel.code.empty()) text += "  code\n" + Indent(SplitLines(kernel.code), "    ");
  return text;
}

std::string Excerpt(Lines lines, std::string_view margin) {
  if (lines.size() > kDifferingLinesShown) {
    const size_t more = lines.size() - kDifferingLinesShown;
    lines.resize(kDifferingLinesShown);
    lines.push_back(Format("and {} more lines", more));
  }
  return Indent(lines, margin);
}

Lines Without(Lines lines, Lines others) {
  std::ranges::sort(others);
  std::erase_if(lines, [&](const auto& line) { return std::ranges::binary_search(others, line); });
  return lines;
}

}  // namespace

std::string Explain(const Program& canonical, const Target& target, const ExplainOptions& options) {
  std::string text = "canonical graph\n" + Indent(Listing(canonical), "  ");
  text += "\n" + DescribeKey(canonical, target);
  if (options.passes) text += ExplainPasses(canonical, target);
  const std::vector<ExplainedKernel> kernels = ExplainKernels(canonical, target, options);
  const std::vector<std::string> symbols = SignatureOf(canonical).symbols;
  for (size_t i = 0; i < kernels.size(); ++i) {
    text += "\n" + DescribeKernel(i, kernels[i], canonical, symbols);
  }
  return text;
}

std::string ExplainDifference(const Program& first, const Program& second, const Target& target) {
  if (HashCanonical(first) == HashCanonical(second)) {
    return "The two graphs have one canonical form, and so one key.\n\n" +
           DescribeKey(first, target);
  }
  const Lines first_lines = Listing(first);
  const Lines second_lines = Listing(second);
  std::string difference = Excerpt(Without(first_lines, second_lines), "- ") +
                           Excerpt(Without(second_lines, first_lines), "+ ");
  if (difference.empty()) difference = "in what their unused nodes demand of a launch\n";
  return Format("The keys differ because the canonical graphs differ:\n{}\nfirst {}second {}",
                difference, DescribeKey(first, target), DescribeKey(second, target));
}

}  // namespace kiln
