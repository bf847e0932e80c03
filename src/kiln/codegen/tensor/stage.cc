#include "kiln/codegen/tensor/stage.h"

#include <algorithm>

namespace kiln {

std::vector<TermId> Stage::Roots() const {
  std::vector<TermId> roots = values;
  roots.insert(roots.end(), initial.begin(), initial.end());
  for (const Store& store : Writes()) {
    for (const Index::Addend& addend : store.offset.addends) roots.push_back(addend.atom);
  }
  return roots;
}

std::vector<Store> Stage::Writes() const {
  std::vector<Store> writes = stores;
  writes.insert(writes.end(), totals.begin(), totals.end());
  return writes;
}

void Stage::Rewrite(Rewriter& rewrite) {
  for (TermId& value : values) value = rewrite(value);
  for (TermId& value : initial) value = rewrite(value);
  for (Store& store : stores) store.offset = rewrite(store.offset);
  for (Store& store : totals) store.offset = rewrite(store.offset);
}

std::vector<BufferId> Reads(const Terms& terms, const Stage& stage) {
  std::vector<BufferId> buffers;
  for (const TermId load : terms.Find(stage.Roots(), TermKind::kLoad)) {
    buffers.push_back(terms[load].id);
  }
  std::ranges::sort(buffers);
  buffers.erase(std::ranges::unique(buffers).begin(), buffers.end());
  return buffers;
}

Index DenseOffset(Terms& terms, const Shape& shape) {
  return Dot(terms.Axes(shape), DenseStrides(shape));
}

TermId Narrowest(const Terms& terms, TermId value) {
  const Term& term = terms[value];
  const bool is_widened =
      term.kind == TermKind::kCast && term.dtype == kF32 && IsNarrow(terms[term.operands[0]].dtype);
  return is_widened ? term.operands[0] : value;
}

std::optional<Extent> StrideAlong(const Terms& terms, const Index& offset, int slot) {
  Extent stride;
  for (const auto& [atom, weight] : offset.addends) {
    if ((terms.AxesOf(atom) & AxisBit(slot)) == 0) continue;
    if (terms[atom].kind == TermKind::kClamp) return std::nullopt;
    if (terms[atom].kind == TermKind::kAxis) stride = weight;
  }
  return stride;
}

}  // namespace kiln
