#include "kiln/base/error.h"
#include "kiln/codegen/product/product.h"

namespace kiln {

bool HostTakes(const Terms& /*terms*/, const Product& /*product*/) { return false; }
bool HostTakes(const Terms& /*terms*/, const Attention& /*attention*/) { return false; }

void ScheduleOnHost(Launcher& /*launcher*/, const Product& /*product*/) { Bug("not taken"); }
void ScheduleOnHost(Launcher& /*launcher*/, const Attention& /*attention*/) { Bug("not taken"); }

}  // namespace kiln
