#include <algorithm>
#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/memory_order.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

struct Affine {
  TermId scale;
  TermId offset;
};

// Matches scale * carry + offset, where neither reads the carry's buffer.
std::optional<Affine> MatchAffine(Terms& terms, TermId next, TermId carry) {
  const DType dtype = terms[next].dtype;
  const auto is_free = [&](TermId term) {
    const std::vector<TermId> loads = terms.Find({&term, 1}, TermKind::kLoad);
    return std::ranges::none_of(loads,
                                [&](TermId load) { return terms[load].id == terms[carry].id; });
  };
  const auto other_factor = [&](const Term& product) -> std::optional<TermId> {
    if (product.operands[0] == carry) return product.operands[1];
    return product.operands[1] == carry ? std::optional(product.operands[0]) : std::nullopt;
  };
  const auto scale_of = [&](TermId term) -> std::optional<TermId> {
    if (term == carry) return terms.Constant(dtype, int64_t{1});
    const bool is_product = terms[term].kind == TermKind::kApply && terms[term].op == Op::kMul;
    return is_product ? other_factor(terms[term]) : std::nullopt;
  };

  const Term& root = terms[next];
  std::optional<TermId> scale = scale_of(next);
  TermId offset = terms.Constant(dtype, int64_t{0});
  if (root.kind == TermKind::kMulAdd) {
    scale = other_factor(root);
    offset = root.operands[2];
  } else if (root.kind == TermKind::kApply && (root.op == Op::kAdd || root.op == Op::kSub)) {
    const int side = is_free(root.operands[0]) ? 1 : 0;
    scale = scale_of(root.operands[side]);
    offset = root.operands[1 - side];
    if (scale && root.op == Op::kSub) {
      TermId& subtracted = side == 0 ? offset : *scale;
      subtracted = terms.Apply(Op::kNeg, {subtracted});
    }
  }
  if (!scale || !is_free(*scale) || !is_free(offset)) return std::nullopt;
  return Affine{*scale, offset};
}

void EditStage(SectionEditor& editor, size_t index) {
  Terms& terms = editor.terms;
  const Stage& recurrence = editor.stages[index];
  if (recurrence.kind != Stage::Kind::kRecurrence || recurrence.values.size() != 1) return;
  const std::optional<Affine> affine =
      MatchAffine(terms, recurrence.values[0], editor.Load(recurrence.stores[0]));
  if (!affine) return;
  const DType dtype = terms[recurrence.values[0]].dtype;
  Stage scan = recurrence;
  scan.kind = Stage::Kind::kScan;
  scan.monoid = Monoid::kAffine;
  scan.exclusive = true;
  scan.values = {affine->scale, affine->offset};
  scan.initial = {terms.Constant(dtype, int64_t{1}), recurrence.initial[0]};
  if (!PrefersScan(terms, editor.plan, scan)) return;

  // The prefixes lie as the inputs do, so that whatever order suits the one suits the other.
  const Index offset =
      OffsetInOrder(terms, scan.shape, MemoryOrder(terms, scan.shape, scan.values));
  const auto prefixes = [&] { return Store{editor.Allocate(dtype, scan.shape).buffer, offset}; };
  scan.stores = {prefixes(), prefixes()};
  scan.totals = {editor.Allocate(dtype, Restrict(scan.shape, ~scan.folded)), recurrence.totals[0]};
  editor.Add(index, scan);
  editor.Define(index, recurrence.stores[0], scan.shape, editor.Load(scan.stores[1]));
}

}  // namespace

void ScanAffineRecurrences(LoweredProgram& program) {
  EditSections(program, [](SectionEditor& editor) {
    for (size_t i = 0; i < editor.stages.size(); ++i) EditStage(editor, i);
  });
}

}  // namespace kiln
