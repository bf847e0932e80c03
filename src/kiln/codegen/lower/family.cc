#include "kiln/codegen/lower/family.h"

#include "kiln/base/error.h"

namespace kiln {

Family FamilyOf(Op op) {
  using enum Op;
  // clang-format off
  switch (op) {
    case kConst: case kRuntimeScalar: case kIota: case kReducedCount: case kRandomBits:
      return Family::kSource;
    case kPermute: case kReshape: case kBroadcastTo: case kUnsqueeze: case kSqueeze: case kSlice:
    case kConcat: case kFlip: case kRoll: case kPad: case kTriu: case kTril: case kUnfold:
      return Family::kLayout;
    case kIndexSelect: case kGather:
      return Family::kIndexedRead;
    case kIndexAdd: case kScatterAdd: case kScatter:
      return Family::kScatter;
    case kReduce: case kMeanAll: case kMeanDim: case kArgmax: case kArgmin: case kPrefixScan:
    case kLogSoftmaxLastDim: case kFused:
      return Family::kReduction;
    case kSort: case kArgsort: case kTopK: case kArgTopK:
      return Family::kSort;
    case kMatMul: case kGroupedMatMul: case kScaledMatMul:
      return Family::kMatMul;
    case kScan: case kScanPlaceholder: case kView:
      return Family::kRecurrence;
    default:
      KILN_CHECK(IsElementwise(op));
      return Family::kElementwise;
  }
  // clang-format on
}

}  // namespace kiln
