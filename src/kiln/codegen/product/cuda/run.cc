#include "kiln/codegen/product/cuda/run.h"

#include <algorithm>
#include <array>
#include <set>

#include "kiln/codegen/product/cuda/dequantize.h"

namespace kiln::cuda {

Run::Run(Terms& terms, PlanBuilder& plan, TermId value, const SlotExtent& axis, int length) {
  const Index first = terms.Axis(kChunkSlot, plan.CeilDiv(axis.extent, length)) * length;
  const TermId zero = terms.Constant(terms[value].dtype, int64_t{0});
  for (int i = 0; i < length; ++i) {
    const Index position = first + i;
    const TermId exists = i == 0 ? Terms::kTrue : terms.Less(position, axis.extent);
    Rewriter at_position(terms, {.axes = {{axis.slot, position}}, .guard = exists});
    elements_.push_back(terms.Select(exists, at_position(value), zero));
  }
  MergeLoads(terms);
}

void Run::MergeLoads(Terms& terms) {
  const std::vector<TermId> loads = terms.Find(elements_, TermKind::kLoad);
  std::set<TermId> left(loads.begin(), loads.end());
  for (int bytes = kChunkBytes; bytes >= 1; bytes /= 2) {
    for (const TermId first : loads) {
      const Term& load = terms[first];
      const int lanes = bytes / SizeOf(load.dtype);
      if (lanes == 0 || !left.contains(first) || load.index.KnownFactor() % lanes != 0) continue;
      WideLoad wide{terms.ValueOf(load.index)};
      for (int i = 0; i < lanes; ++i) {
        wide.loads.push_back(terms.Load(load.id, load.dtype, load.index + i, load.operands[0]));
      }
      if (!std::ranges::all_of(wide.loads, [&](TermId each) { return left.contains(each); })) {
        continue;
      }
      for (const TermId each : wide.loads) left.erase(each);
      wide_loads_.push_back(std::move(wide));
      loaded_bytes_ += bytes;
    }
  }
  // A load that gives another its offset has the smaller id.
  std::ranges::sort(wide_loads_, {}, [](const WideLoad& wide) { return wide.loads[0]; });
}

Run::Loaded Run::Load(Scope& scope) const {
  KernelBuilder& b = scope.builder();
  Loaded loaded;
  for (const auto& [offset, loads] : wide_loads_) {
    const Term& first = scope.terms()[loads[0]];
    const int lanes = std::ssize(loads);
    const int size = SizeOf(first.dtype);
    const Value mask = Both(scope.Mask(), scope(first.operands[0]));
    const Value vector =
        b.Load(b.Bind(first.id), scope(offset), lanes, {.mask = mask, .alignment = lanes * size});
    for (int i = 0; i < lanes; ++i) {
      scope.Define(loads[i], Lane(vector, i));
      if (!IsInteger(first.dtype) || size > 4) continue;
      loaded[loads[i]] = lanes * size < 4
                             ? Bits{Convert(Lane(vector, i), kU32)}
                             : Bits{Lane(Bitcast(vector, kU32), i * size / 4), i * size % 4 * 8};
    }
  }
  return loaded;
}

Value Run::Words(Scope& scope, const Loaded& loaded) const {
  const Terms& terms = scope.terms();
  const DType dtype = terms[elements_[0]].dtype;
  std::vector<Value> parts;
  if (dtype != kBF16 && dtype != kF16) {
    for (const TermId element : elements_) parts.push_back(scope(element));
    return Bitcast(Concat(parts), kU32);
  }
  for (size_t i = 0; i < elements_.size(); i += 2) {
    const Term& low = terms[elements_[i]];
    const Term& high = terms[elements_[i + 1]];
    if (low.kind != TermKind::kCast || high.kind != TermKind::kCast) {
      const std::array pair{scope(elements_[i]), scope(elements_[i + 1])};
      parts.push_back(Bitcast(ir::Concat(pair), kU32));
    } else if (const Value word =
                   Dequantize(scope, loaded, dtype, {low.operands[0], high.operands[0]})) {
      parts.push_back(word);
    } else {
      const std::array pair{scope(low.operands[0]), scope(high.operands[0])};
      parts.push_back(Bitcast(Convert(ir::Concat(pair), dtype), kU32));
    }
  }
  return Concat(parts);
}

}  // namespace kiln::cuda
