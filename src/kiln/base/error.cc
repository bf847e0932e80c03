#include "kiln/base/error.h"

#include <string_view>

namespace kiln {

void Bug(const char* what, std::source_location where) {
  const std::string_view path = where.file_name();
  Fail(ErrorCode::kInternal, "bug in kiln at {}:{}: {}", path.substr(path.rfind('/') + 1),
       where.line(), what);
}

}  // namespace kiln
