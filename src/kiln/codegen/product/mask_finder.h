#pragma once

#include "kiln/codegen/product/product.h"

// Finds the mask within a score or a weight. No condition that it gives depends on a product.
namespace kiln {

struct Masked {
  TermId hidden;  // Where it holds, the term is -inf or has -inf added to it.
  TermId rest;    // The term everywhere else.
};
Masked FindMask(Terms& terms, TermId score);

// Where the weight is 0 because it is a multiple of exp(-inf).
TermId FindZeros(Terms& terms, TermId weight);

// The term, simplified for where the condition holds.
TermId Assuming(Terms& terms, TermId condition, TermId term);

}  // namespace kiln
