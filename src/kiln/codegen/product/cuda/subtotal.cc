#include "kiln/codegen/product/cuda/subtotal.h"

#include <array>

namespace kiln::cuda {

Subtotal::Subtotal(KernelBuilder& b, Terms& terms, const Multiplication& product, const Sums& sums,
                   const Corner& corner, int pitch, Value term)
    : sums_(sums), pitch_(pitch), tile_(b, terms, 2) {
  if (!product.scale) return;
  // With the warp's columns as a part, a scale that covers them all is seen not to vary.
  const Result& result = product.result;
  const int columns = sums.columns();
  const Index column =
      terms.Axis(kPartSlot, b.plan().CeilDiv(result.columns.extent, columns)) * columns +
      terms.Axis(kChunkSlot, columns / 2) * 2 + terms.Axis(kLaneSlot, 2);
  scale_ = Rewriter(terms, {.axes = {{result.columns.slot, column}}})(*product.scale);
  const Value room = b.Int(result.columns.extent, kI32) - corner.column;
  tile_.Bind(kBatchSlot, corner.batch);
  tile_.Bind(kKSlot, term);
  tile_.Bind(kPartSlot, corner.column / columns);
  tile_.Restrict(room > 0);
  tile_.Preload({&scale_, 1});
  scopes_.emplace(tile_, result, sums, corner, std::span(&scale_, 1), sums.fragments(),
                  [&](Scope& scope, int fragment) {
                    scope.BindChunk(sums.own_column() / 2, fragment * kFragmentColumns / 2);
                    scope.KeepWithin({}, room, result.columns.extent.KnownFactor() % 2 == 0);
                  });
  for (int strip = 0; strip < sums.strips(); ++strip) {
    for (const int down : {0, 8}) scopes_->Row(strip * pitch + down);
  }
}

void Subtotal::AddTo(const Sums& totals) {
  for (int strip = 0; strip < sums_.strips(); ++strip) {
    for (int fragment = 0; fragment < sums_.fragments(); ++fragment) {
      const auto scales = [&](int down) {
        return Splat(scopes_->At(strip * pitch_ + down, fragment)(scale_), 2);
      };
      const Value own = sums_.at(strip, fragment).Get();
      const ir::Variable& total = totals.at(strip, fragment);
      total.Set(scopes_ ? MulAdd(own, ir::Concat(std::array{scales(0), scales(8)}), total.Get())
                        : total.Get() + own);
    }
  }
}

}  // namespace kiln::cuda
