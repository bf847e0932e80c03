#include "kiln/codegen/print.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "kiln/base/error.h"

namespace kiln {
namespace {

std::string_view NameOf(Monoid monoid) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"add", "mul", "min", "max", "and", "or", "xor", "scaled_sum",
                                       "moments", "argmin", "argmax", "complex_mul", "affine"});
  return kNames.at(static_cast<size_t>(monoid));
}

std::string_view SignOf(Op op) {
  constexpr auto kSigns = std::to_array<std::pair<Op, std::string_view>>({{Op::kAdd, "+"},
                                                                          {Op::kSub, "-"},
                                                                          {Op::kMul, "*"},
                                                                          {Op::kDiv, "/"},
                                                                          {Op::kEqual, "=="},
                                                                          {Op::kNe, "!="},
                                                                          {Op::kLt, "<"},
                                                                          {Op::kLe, "<="},
                                                                          {Op::kGt, ">"},
                                                                          {Op::kGe, ">="}});
  const auto* sign = std::ranges::find(kSigns, op, &std::pair<Op, std::string_view>::first);
  return sign == kSigns.end() ? "" : sign->second;
}

std::string Grouped(const std::string& text) {
  int depth = 0;
  for (const char letter : text) {
    depth += letter == '(' || letter == '[' ? 1 : letter == ')' || letter == ']' ? -1 : 0;
    if (letter == ' ' && depth == 0) return "(" + text + ")";
  }
  return text;
}

class StagePrinter {
 public:
  StagePrinter(const Terms& terms, const PlanBuilder& plan, const Stage& stage)
      : terms_(terms), plan_(plan), stage_(stage) {
    const std::vector<TermId> roots = stage.Roots();
    for (const TermId root : roots) ++uses_[root];
    terms.Walk(roots, [&](TermId id) {
      for (const TermId operand : terms[id].operands) ++uses_[operand];
      for (const Index::Addend& addend : terms[id].index.addends) ++uses_[addend.atom];
      return true;
    });
  }

  std::string Print(std::string_view margin) {
    const std::string values = Values(stage_.values);
    std::string text = Format("{} = ", Places(stage_.Writes()));
    if (stage_.kind == Stage::Kind::kMap) {
      text += values;
    } else {
      text += Format("{}({})", Action(), values);
    }
    if (!stage_.initial.empty()) text += " from " + Values(stage_.initial);
    if (stage_.shape.size() > static_cast<size_t>(std::ranges::count(stage_.shape, 1))) {
      text += "  for " + Axes();
    }
    text = Format("{}{}\n", margin, text);
    for (const std::string& line : definitions_) text += Format("{}  where {}\n", margin, line);
    return text;
  }

 private:
  std::string Action() const {
    std::vector<std::string> axes;
    for (size_t slot = 0; slot < stage_.shape.size(); ++slot) {
      if ((stage_.folded & AxisBit(slot)) != 0) axes.push_back(Format("i{}", slot));
    }
    const std::string along = Format("[{}]", Join(axes));
    switch (stage_.kind) {
      case Stage::Kind::kFold:
        return Format("fold.{}{}", NameOf(stage_.monoid), along);
      case Stage::Kind::kScan:
        return Format("scan.{}{}{}{}", NameOf(stage_.monoid), stage_.reverse ? ".reverse" : "",
                      stage_.exclusive ? ".exclusive" : "", along);
      case Stage::Kind::kRecurrence:
        return "recurrence" + along;
      default:
        return "custom" + along;
    }
  }

  std::string Axes() const {
    std::vector<std::string> axes;
    for (size_t slot = 0; slot < stage_.shape.size(); ++slot) {
      const Extent& extent = stage_.shape[slot];
      if (extent != 1) axes.push_back(Format("i{} < {}", slot, extent.ToString()));
    }
    return Join(axes);
  }

  std::string Places(const std::vector<Store>& stores) {
    std::vector<std::string> places;
    places.reserve(stores.size());
    for (const Store& store : stores) {
      places.push_back(Format("{}{}", store.needed ? "" : "%", Place(store.buffer, store.offset)));
    }
    return Join(places);
  }

  std::string Place(BufferId buffer, const Index& offset) {
    return Format("{}[{}]", plan_.NameOf(buffer), Text(offset));
  }

  std::string Values(std::span<const TermId> values) {
    std::vector<std::string> texts;
    for (const TermId value : values) texts.push_back(Text(value));
    return Join(texts);
  }

  std::string Text(const Index& index) {
    std::vector<Index::Addend> addends = index.addends;
    std::ranges::stable_sort(addends, std::greater(),
                             [](const Index::Addend& addend) { return Nominal(addend.weight); });
    std::string text;
    const auto add = [&](const Extent& weight, const std::string& atom) {
      const bool is_negative = (-weight).IsNonNegative();
      const Extent size = is_negative ? -weight : weight;
      text += text.empty() ? (is_negative ? "-" : "") : (is_negative ? " - " : " + ");
      text += atom.empty() ? Grouped(size.ToString())
              : size == 1  ? atom
                           : Format("{}*{}", Grouped(size.ToString()), atom);
    };
    for (const auto& [atom, weight] : addends) add(weight, Grouped(Text(atom)));
    if (index.constant != 0) add(index.constant, "");
    return text.empty() ? "0" : text;
  }

  // A term with several uses gets a name, so that the text grows only as the terms do.
  std::string Text(TermId id) {
    if (const auto name = names_.find(id); name != names_.end()) return name->second;
    std::string text = Spelling(id);
    constexpr size_t kLongestRepeated = 12;
    if (uses_[id] < 2 || text.size() <= kLongestRepeated) return text;
    const std::string name = Format("x{}", definitions_.size());
    definitions_.push_back(Format("{} = {}", name, text));
    return names_[id] = name;
  }

  std::string Spelling(TermId id) {
    const Term& term = terms_[id];
    const auto call = [&](std::string_view name) {
      return Format("{}({})", name, Values(term.operands));
    };
    switch (term.kind) {
      case TermKind::kAxis:
        return Format("i{}", term.id);
      case TermKind::kIteration:
        return "round";
      case TermKind::kQuotient:
        return Format("{} / {}", Grouped(Text(term.index)), Grouped(term.extent.ToString()));
      case TermKind::kClamp:
        return Format("clamp({}, {})", Text(term.operands[0]), term.extent.ToString());
      case TermKind::kConstant:
        if (term.dtype == kBool) return id == Terms::kTrue ? "true" : "false";
        return IsFloat(term.dtype) ? Format("{:g}", ToDouble(*terms_.AsConstant(id)))
                                   : ToString(*terms_.AsConstant(id));
      case TermKind::kScalar:
        return Format("scalar{}", term.id);
      case TermKind::kIndex:
        return Text(term.index);
      case TermKind::kHolds:
        return Text(term.index) + " >= 0";
      case TermKind::kLoad: {
        const std::string place = Place(term.id, term.index);
        const TermId guard = term.operands[0];
        return guard == Terms::kTrue ? place : Format("{} if {}", place, Grouped(Text(guard)));
      }
      case TermKind::kResult:
        return "%" + Place(term.id, term.index);
      case TermKind::kApply: {
        if (SignOf(term.op).empty()) return call(NameOf(term.op));
        const std::string left = Grouped(Text(term.operands[0]));
        return Format("{} {} {}", left, SignOf(term.op), Grouped(Text(term.operands[1])));
      }
      case TermKind::kComplex:
        return call(Format("{}.{}", NameOf(term.op), term.id == 0 ? "real" : "imag"));
      case TermKind::kPowI:
        return Format("pow_i({}, {})", Text(term.operands[0]), term.id);
      case TermKind::kSoftExp:
        return call("soft_exp");
      case TermKind::kRandom:
        return call("random_bits");
      case TermKind::kMulAdd:
        return call("mul_add");
      case TermKind::kCast:
        return call(NameOf(term.dtype));
      case TermKind::kSelect:
        return call("select");
      case TermKind::kCheck:
        return call("check");
    }
    Bug("unknown kind of term");
  }

  const Terms& terms_;
  const PlanBuilder& plan_;
  const Stage& stage_;
  std::map<TermId, int> uses_;
  std::map<TermId, std::string> names_;
  std::vector<std::string> definitions_;
};

std::string KernelText(const Terms& terms, const PlanBuilder& plan, const FusedKernel& kernel,
                       const std::string& margin) {
  std::map<const Stage*, const Sweep*> sweeps;
  for (const Sweep& sweep : kernel.sweeps) {
    for (const Stage& stage : sweep.stages) sweeps[&stage] = &sweep;
  }
  std::string text = Format("{}kernel with rows {}\n", margin, ToString(kernel.row_shape));
  const Sweep* previous = nullptr;
  for (const Stage* stage : kernel.Stages()) {
    const Sweep* sweep = sweeps[stage];
    if (sweep != nullptr && sweep != previous) {
      text += Format("{}  sweep of {}{}\n", margin, sweep->length.ToString(),
                     sweep->reverse ? " in reverse" : "");
    }
    previous = sweep;
    text += StagePrinter(terms, plan, *stage).Print(margin + (sweep != nullptr ? "    " : "  "));
  }
  return text;
}

}  // namespace

std::string ToString(const LoweredProgram& program) {
  std::string text;
  for (const Section& section : program.sections) {
    if (section.repeats) {
      text += Format("repeat {}", section.repeats->ToString());
      if (section.limit)
        text += Format(" while round < {}[0]", program.plan.NameOf(*section.limit));
      text += "\n";
    }
    for (const Stage& stage : section.stages) {
      text += StagePrinter(program.terms, program.plan, stage).Print(section.repeats ? "  " : "");
    }
  }
  return text;
}

std::string ToString(const Terms& terms, const PlanBuilder& plan,
                     const std::vector<FusedSection>& sections) {
  std::string text;
  for (const FusedSection& section : sections) {
    if (section.repeats) text += Format("repeat {}\n", section.repeats->ToString());
    for (const FusedKernel& kernel : section.kernels) {
      if (kernel.Stages().empty()) continue;
      text += KernelText(terms, plan, kernel, section.repeats ? "  " : "");
    }
  }
  return text;
}

}  // namespace kiln
