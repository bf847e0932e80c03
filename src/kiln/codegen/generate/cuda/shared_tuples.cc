#include "kiln/codegen/generate/cuda/shared_tuples.h"

#include <algorithm>
#include <utility>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {

using ir::Value;

SharedTuples::SharedTuples(const Tuple& like, int slots) : lanes_(like[0].lanes()) {
  for (const Value value : like) {
    memories_.push_back(value.builder().Shared(value.dtype(), slots * lanes_));
  }
}

void SharedTuples::Put(Value slot, const Tuple& values) const {
  for (size_t i = 0; i < values.size(); ++i) {
    slot.builder().Store(memories_[i], slot * lanes_, values[i], AccessTo(slot.builder(), i));
  }
}

Tuple SharedTuples::Get(Value slot) const {
  Tuple values;
  for (size_t i = 0; i < memories_.size(); ++i) {
    values.push_back(
        slot.builder().Load(memories_[i], slot * lanes_, lanes_, AccessTo(slot.builder(), i)));
  }
  return values;
}

Tuple SharedTuples::Fold(Monoid monoid, Value first, int count, int stride) const {
  constexpr size_t kMostRegisters = 64;
  if (count > 2 && count * lanes_ * memories_.size() > kMostRegisters) {
    const Accumulator total(monoid, Get(first), /*blocked=*/false);
    first.builder().For(1, first.builder().Constant(kI32, int64_t{count}), 1,
                        [&](Value i) { total.Add(Get(first + i * stride)); });
    return total.Get();
  }
  std::vector<Tuple> parts(count);
  for (int i = 0; i < count; ++i) parts[i] = Get(first + i * stride);
  return CombineAll(monoid, std::move(parts));
}

void SharedTuples::PutRemote(Value block, Value slot, const Tuple& values) const {
  ir::Builder& b = slot.builder();
  for (size_t i = 0; i < values.size(); ++i) {
    const int bits = BitsOf(values[i].dtype());
    const Value word =
        bits < 32 ? Convert(values[i], kU32) : Bitcast(values[i], bits == 32 ? kU32 : kU64);
    b.Assembly(Format("{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
                      "st.shared::cluster.b{} [remote], %2; }}",
                      bits),
               {}, std::array{b.Address(memories_[i], slot), block, word});
  }
}

ir::Access SharedTuples::AccessTo(const ir::Builder& b, size_t i) const {
  return {.alignment = std::min(16, lanes_ * SizeOf(b.ElementType(memories_[i])))};
}

}  // namespace kiln
