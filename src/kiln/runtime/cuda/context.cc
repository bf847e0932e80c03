#include "kiln/runtime/cuda/context.h"

#include "kiln/runtime/cuda/driver.h"

namespace kiln::cuda {
namespace {

CUstream Handle(Stream stream) { return static_cast<CUstream>(stream); }

bool IsDefault(Stream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUcontext CurrentContext(const Driver& driver) {
  CUcontext current = nullptr;
  driver.Check(driver.cuCtxGetCurrent(&current), "read the current context");
  return current;
}

// Whether the current context, which is given, is on that GPU.
bool IsOn(const Device& device, CUcontext current) {
  return current == device.context() || Driver::CurrentGpu() == device.ordinal();
}

}  // namespace

ContextScope::ContextScope(const Device& device, Stream stream) {
  const Driver& driver = Driver::Get();
  CUcontext current = CurrentContext(driver);
  if (IsDefault(stream)) {
    if (!IsOn(device, current)) Push(device.context());
    return;
  }
  CUcontext own = nullptr;
  driver.Check(driver.cuStreamGetCtx(Handle(stream), &own), "use the stream");
  if (own != current) Push(own);
  if (IsOn(device, own)) return;
  if (pushed_) driver.cuCtxPopCurrent(&own);
  Invalid("the tensors are on GPU {}, but the stream is another GPU's", device.ordinal());
}

ContextScope::ContextScope(CUcontext context) {
  if (CurrentContext(Driver::Get()) != context) Push(context);
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) Driver::Get().cuCtxPopCurrent(&popped);
}

void ContextScope::Push(CUcontext context) {
  const Driver& driver = Driver::Get();
  driver.Check(driver.cuCtxPushCurrent(context), "switch to the GPU's context");
  pushed_ = true;
}

bool IsCapturing(Stream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return false;  // It cannot be captured.
  const Driver& driver = Driver::Get();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver.Check(driver.cuStreamIsCapturing(Handle(stream), &status), "use the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void WaitFor(const Device& device, Stream stream) {
  const Driver& driver = Driver::Get();
  const ContextScope scope(device, stream);
  const CaptureExemption exemption;
  driver.Check(driver.cuStreamSynchronize(Handle(stream)), "finish the stream's work");
}

Event::Event(const Device& device, Stream stream) : device_(device) {
  const Driver& driver = Driver::Get();
  const ContextScope scope(device, stream);
  driver.Check(driver.cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC),
               "make an event");
  if (const CUresult result = driver.cuEventRecord(event_, Handle(stream));
      result != CUDA_SUCCESS) {
    driver.cuEventDestroy(event_);
    driver.Throw(result, "record an event");
  }
}

Event::~Event() {
  if (Driver::IsUsable()) Driver::Get().cuEventDestroy(event_);
}

void Event::Precede(Stream stream) const {
  const Driver& driver = Driver::Get();
  const ContextScope scope(device_, stream);
  driver.Check(driver.cuStreamWaitEvent(Handle(stream), event_, 0), "order two streams");
}

void Event::Wait() const {
  const Driver& driver = Driver::Get();
  const CaptureExemption exemption;
  driver.Check(driver.cuEventSynchronize(event_), "finish the stream's work");
}

}  // namespace kiln::cuda
