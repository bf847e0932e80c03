#include "kiln/graph/event/subgroup.h"

#include "kiln/base/error.h"

namespace kiln {

SubgroupReduceOp SubgroupReduceOpFromTag(uint32_t tag) {
  for (const SubgroupReduceInfo& info : kSubgroupReduceOps) {
    if (info.tag() == tag) return info.op;
  }
  Invalid("unknown subgroup reduction tag {}; the tags are 1 to {}", tag,
          kSubgroupReduceOps.size());
}

}  // namespace kiln
