#include "kiln/codegen/tensor/terms.h"

#include <algorithm>
#include <unordered_set>

#include "kiln/codegen/ir/math.h"

namespace kiln {
namespace {

size_t Hash(const Term& term) {
  size_t hash = 0;
  const auto mix = [&](auto word) { hash = (hash ^ static_cast<size_t>(word)) * 0x100000001b3; };
  const auto mix_extent = [&](const Extent& extent) {
    mix(extent.constant());
    for (const Extent::Term& part : extent.terms()) mix(part.coefficient + part.symbols[0]);
  };
  mix(term.kind);
  mix(term.dtype);
  mix(term.op);
  mix(term.id);
  mix_extent(term.extent);
  mix_extent(term.index.constant);
  for (const TermId operand : term.operands) mix(operand);
  for (const auto& [atom, weight] : term.index.addends) {
    mix(atom);
    mix_extent(weight);
  }
  return hash;
}

}  // namespace

int OwnCost(const Term& term) {
  switch (term.kind) {
    case TermKind::kAxis:
    case TermKind::kIteration:
    case TermKind::kConstant:
    case TermKind::kScalar:
    case TermKind::kResult:
      return 0;
    case TermKind::kLoad:
    case TermKind::kQuotient:
    case TermKind::kPowI:
      return 3;
    case TermKind::kApply:
      return std::max(1, ir::ElementwiseCost(term.op));
    case TermKind::kSoftExp:
      return ir::ElementwiseCost(Op::kExp);
    case TermKind::kRandom:
      return 50;
    case TermKind::kComplex:
      return 10 + 2 * ir::ElementwiseCost(term.op);
    default:
      return 1;
  }
}

Terms::Terms() {
  Intern({.dtype = kBool, .id = 0});
  Intern({.dtype = kBool, .id = 1});
}

TermId Terms::Intern(Term term, std::optional<Range> range) {
  const size_t hash = Hash(term);
  const auto [first, last] = by_hash_.equal_range(hash);
  for (auto match = first; match != last; ++match) {
    if (entries_[match->second].term == term) return match->second;
  }
  AxisSet axes = term.kind == TermKind::kAxis ? AxisBit(term.id) : AxesOf(term.index);
  for (const TermId operand : term.operands) axes |= AxesOf(operand);
  entries_.push_back({std::move(term), axes, std::move(range)});
  return by_hash_.emplace(hash, entries_.size() - 1)->second;
}

AxisSet Terms::AxesOf(const Index& index) const {
  AxisSet axes = 0;
  for (const Index::Addend& addend : index.addends) axes |= AxesOf(addend.atom);
  return axes;
}

void Terms::Walk(std::span<const TermId> roots, const std::function<bool(TermId)>& enter) const {
  std::unordered_set<TermId> seen;
  std::vector<TermId> pending(roots.rbegin(), roots.rend());
  while (!pending.empty()) {
    const TermId id = pending.back();
    pending.pop_back();
    if (!seen.insert(id).second || !enter(id)) continue;
    const Term& term = (*this)[id];
    pending.insert(pending.end(), term.operands.rbegin(), term.operands.rend());
    for (const Index::Addend& addend : term.index.addends) pending.push_back(addend.atom);
  }
}

std::vector<TermId> Terms::Find(std::span<const TermId> roots, TermKind kind) const {
  // Many roots may share most of their terms, which one walk then visits only once.
  constexpr size_t kMostRememberedRoots = 16;
  std::vector<TermId> found;
  const auto collect = [&](std::span<const TermId> from, std::vector<TermId>& into) {
    Walk(from, [&](TermId term) {
      if ((*this)[term].kind == kind) into.push_back(term);
      return true;
    });
  };
  if (kind == TermKind::kLoad && roots.size() <= kMostRememberedRoots) {
    for (const TermId root : roots) {
      const auto [loads, is_new] = loads_.try_emplace(root);
      if (is_new) collect({&root, 1}, loads->second);
      found.insert(found.end(), loads->second.begin(), loads->second.end());
    }
  } else {
    collect(roots, found);
  }
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

int Terms::Cost(std::span<const TermId> roots, AxisSet axes) const {
  int cost = 0;
  Walk(roots, [&](TermId term) {
    const bool varies = (AxesOf(term) & axes) == axes;
    if (varies) cost += OwnCost((*this)[term]);
    return varies;
  });
  return cost;
}

}  // namespace kiln
