#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "kiln/graph/expression.h"

namespace kiln {

// An operand in a region. A leaf has no dtype of its own, so it is made afresh at each use.
struct KissOperand {
  std::optional<ops::Value> value;
  std::function<ops::Value(DType)> leaf;
};

// One use of a KISS op. Decoding it gives each leaf among `operands` its value.
struct KissCall {
  std::string_view op;
  std::string_view blob;
  std::vector<KissOperand> operands;
  std::optional<uint32_t> extract;  // The slot of the launch scalar that an extract hands it.
  ops::Value first_input;
};

// Spells a KISS op in kiln's ops. The result of a leaf op is a leaf.
KissOperand DecodeKissOp(KissCall& call);

}  // namespace kiln
