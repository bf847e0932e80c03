#pragma once

#ifdef __aarch64__
#include <fpu_control.h>
#else
#include <xmmintrin.h>
#endif

namespace kiln::host {

// Rounds to nearest and keeps subnormals, which a framework may have told this thread to flush.
class IeeeMode {
 public:
  IeeeMode() {
    if (differs()) Write(kIeee);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;
  ~IeeeMode() {
    if (differs()) Write(saved_);
  }

  // This thread's control register.
#ifdef __aarch64__
  static constexpr unsigned kIeee = _FPU_DEFAULT;
  static constexpr unsigned kFlags = 0;  // They have a register of their own.
  static unsigned Read() {
    fpu_control_t control = 0;
    _FPU_GETCW(control);
    return control;
  }
  static void Write(fpu_control_t control) { _FPU_SETCW(control); }
#else
  static constexpr unsigned kIeee = _MM_MASK_MASK;
  static constexpr unsigned kFlags = _MM_EXCEPT_MASK;
  static unsigned Read() { return _mm_getcsr(); }
  static void Write(unsigned control) { _mm_setcsr(control); }
#endif

 private:
  bool differs() const { return (saved_ & ~kFlags) != kIeee; }

  unsigned saved_ = Read();
};

}  // namespace kiln::host
