// An NVRTC of version MAJOR.MINOR. It refuses every program, with the options as its log.

#include <stdio.h>
#include <string.h>

enum { kCompilationError = 6 };

static const int kArchitectures[] = {75, 80, 86, 87, 89, 90, 100, 101, 120};
static const int kArchitectureCount = MAJOR == 12 && MINOR < 8 ? 6 : 9;
static char options_given[1024];

// NOLINTBEGIN(readability-identifier-naming)
int nvrtcCreateProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }

int nvrtcVersion(int* major, int* minor) {
  *major = MAJOR;
  *minor = MINOR;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchitectureCount;
  return 0;
}

int nvrtcGetSupportedArchs(int* architectures) {
  memcpy(architectures, kArchitectures, kArchitectureCount * sizeof(int));
  return 0;
}

int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  (void)program;
  int used = 0;
  for (int i = 0; i < count; ++i) {
    used += snprintf(options_given + used, sizeof options_given - used, "%s ", options[i]);
  }
  return kCompilationError;
}

int nvrtcGetProgramLogSize(void* program, size_t* size) {
  (void)program;
  *size = sizeof options_given;
  return 0;
}

int nvrtcGetProgramLog(void* program, char* log) {
  (void)program;
  memcpy(log, options_given, sizeof options_given);
  return 0;
}
// NOLINTEND(readability-identifier-naming)
