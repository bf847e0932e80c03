#include "kiln/base/error.h"
#include "kiln/codegen/product/product.h"

namespace kiln {

bool CudaTakes(Terms& /*terms*/, PlanBuilder& /*plan*/, const Product& /*product*/) {
  return false;
}
bool CudaTakes(Terms& /*terms*/, PlanBuilder& /*plan*/, const Attention& /*attention*/) {
  return false;
}

void ScheduleOnCuda(Launcher& /*launcher*/, const Product& /*product*/) { Bug("not taken"); }
void ScheduleOnCuda(Launcher& /*launcher*/, const Attention& /*attention*/) { Bug("not taken"); }

}  // namespace kiln
