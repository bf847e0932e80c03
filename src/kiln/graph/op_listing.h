#pragma once

#include <string>

namespace kiln {

// The op table for a terminal, for a script, and as docs/ops.md.
std::string OpsAsText();
std::string OpsAsJson();
std::string OpsAsMarkdown();

}  // namespace kiln
