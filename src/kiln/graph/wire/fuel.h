#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "kiln/graph/assembler.h"

namespace kiln {

// Decodes a node that travels as a Fuel tag, a blob with its length prefix, and side fields. It may
// take several ordinary nodes. The one returned has no name yet.
ValueId AddFuelNode(GraphAssembler& assembler, Op tag, std::vector<ValueId> operands,
                    std::string_view blob, const AttributeSpec& side_fields);

// The value of a Const whose storage bits are `bits`.
Number DecodeConstBits(uint64_t bits, DType dtype);

}  // namespace kiln
