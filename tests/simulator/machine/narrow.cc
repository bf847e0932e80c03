#include "tests/simulator/machine/narrow.h"

#include <array>
#include <vector>

#include "kiln/codegen/ir/rules.h"
#include "kiln/graph/float_format.h"

namespace kiln::simulator {

std::span<const float> ValuesOf(DType narrow) {
  thread_local std::array<std::vector<float>, kTensorDTypeCount> tables;
  std::vector<float>& table = tables[static_cast<size_t>(narrow)];
  while (table.size() >> BitsOf(narrow) == 0) {
    table.push_back(static_cast<float>(DecodeFloatBits(table.size(), narrow)));
  }
  return table;
}

uint32_t Narrow(float value, DType narrow) { return ir::ConstantBits(narrow, double{value}); }

}  // namespace kiln::simulator
