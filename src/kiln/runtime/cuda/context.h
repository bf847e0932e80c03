#pragma once

#include "kiln/runtime/cuda/device.h"

// As in cuda.h, which this header's users need not have.
struct CUevent_st;

namespace kiln::cuda {

// A CUstream. Null and 1 both name the legacy default stream of whichever context is current.
using Stream = void*;

// Makes the context for work on `stream` current, and afterwards restores whatever was. That is
// the stream's own; for a default stream, the caller's current one, be it green or self-made; and
// the primary one if the caller has none on this GPU.
class ContextScope {
 public:
  ContextScope(const Device& device, Stream stream);
  explicit ContextScope(CUctx_st* context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  void Push(CUctx_st* context);

  bool pushed_ = false;
};

// Whether a CUDA graph is being captured from the stream. Its context must be current.
bool IsCapturing(Stream stream);

// Waits for one stream, which is allowed while others are being captured.
void WaitFor(const Device& device, Stream stream);

// Marks all that a stream has been given so far.
class Event {
 public:
  Event(const Device& device, Stream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  // Makes the stream's later work wait for it.
  void Precede(Stream stream) const;
  // Sleeps until it is done.
  void Wait() const;

 private:
  const Device& device_;
  CUevent_st* event_ = nullptr;
};

}  // namespace kiln::cuda
