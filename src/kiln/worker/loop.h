#pragma once

namespace kiln {

// The body of `kiln worker`: answers its parent's requests until their pipe closes.
void ServeCompiles();

}  // namespace kiln
