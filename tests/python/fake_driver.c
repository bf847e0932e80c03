// A libcuda.so.1 that shows one H100, and fails as an old driver does. OLD_DRIVER_FAILS names the
// call that fails, or is "no GPU", "hang" or "sm_70". With TOO_OLD it also lacks a function, as a
// driver from before CUDA 12 does.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kNoDevice = 100, kNoBinaryForGpu = 209, kSystemDriverMismatch = 803 };
enum { kCapabilityMajor = 75 };

static int Outcome(const char* call, int error) {
  const char* failing = getenv("OLD_DRIVER_FAILS");
  return failing != NULL && strcmp(failing, call) == 0 ? error : 0;
}

static int Give(int* result, int value) {
  *result = value;
  return 0;
}

// NOLINTBEGIN(readability-identifier-naming)
int cuInit(void) {
  while (Outcome("hang", 1)) pause();
  return Outcome("no GPU", kNoDevice) + Outcome("cuInit", kSystemDriverMismatch);
}
int cuLibraryLoadData(void) { return Outcome("cuLibraryLoadData", kNoBinaryForGpu); }
int cuDriverGetVersion(int* version) { return Give(version, 12020); }
int cuDeviceGetCount(int* count) { return Give(count, 1); }
int cuDeviceGetAttribute(int* value, int which) {
  return Give(value, which == kCapabilityMajor ? 9 - Outcome("sm_70", 2) : 0);
}

int cuMemAlloc_v2(uint64_t* address) {
  *address = 1 << 20;  // Nothing is ever copied there.
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kNoBinaryForGpu ? "no kernel image is available" : "driver mismatch";
  if (error == kNoDevice) *text = "no CUDA-capable device is detected";
  return 0;
}

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuCtxGetCurrent)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuKernelGetFunction)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuLibraryGetKernel)
SUCCEEDS(cuLibraryUnload)
SUCCEEDS(cuMemAllocFromPoolAsync)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeAsync)
SUCCEEDS(cuMemHostGetDevicePointer_v2)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemPoolCreate)
SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuMemcpy)
SUCCEEDS(cuMemcpyAsync)
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuStreamGetCtx)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
#ifndef TOO_OLD
SUCCEEDS(cuTensorMapEncodeTiled)
#endif
// NOLINTEND(readability-identifier-naming)
