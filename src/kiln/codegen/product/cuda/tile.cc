#include "kiln/codegen/product/cuda/tile.h"

namespace kiln::cuda {

SharedBytes::SharedBytes(ir::Builder& builder, int size)
    : memory_(builder.Shared(kU8, size, /*alignment=*/8 * kPanelBytes)), size_(size) {}

Value SharedBytes::Address(Value offset) const { return offset.builder().Address(memory_, offset); }

Value SharedBytes::Load(Value offset, DType dtype, int lanes, Value mask) const {
  const int bytes = lanes * SizeOf(dtype);
  return Bitcast(offset.builder().Load(memory_, offset, bytes, {.mask = mask, .alignment = bytes}),
                 dtype);
}

void SharedBytes::Store(Value offset, Value value, Value mask) const {
  const Value bytes = Bitcast(value, kU8);
  offset.builder().Store(memory_, offset, bytes, {.mask = mask, .alignment = bytes.lanes()});
}

Value Tile::Offset(Value row, Value column, int row_plus, int column_plus) const {
  const Value byte = column * SizeOf(dtype);
  const int byte_plus = column_plus * SizeOf(dtype);
  const Value within = (byte & (kPanelBytes - 1)) ^ ((row & 7) * kChunkBytes);
  const int flip = (byte_plus % kPanelBytes) ^ (row_plus % 8 * kChunkBytes);
  const Value own = (byte >> 7) * panel_bytes() + row * kPanelBytes + (within ^ flip);
  const int distance = byte_plus / kPanelBytes * panel_bytes() + row_plus * kPanelBytes;
  return start + own + distance;
}

}  // namespace kiln::cuda
