// An NVRTC that says that it is 13.0, and compiles nothing.

// NOLINTBEGIN(readability-identifier-naming)
int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

int nvrtcCreateProgram(void) { return 1; }
const char* nvrtcGetErrorString(void) { return "it is a fake"; }
// NOLINTEND(readability-identifier-naming)
