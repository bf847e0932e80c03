// Before 3.14, Python ends a daemon thread that wants the GIL during shutdown with pthread_exit.
// Unwinding our frames would then abort in a destructor, or release objects without the GIL. So
// the thread stops for good at the first of them instead, as it does in later Pythons.
//
// The linker's --wrap puts this in front of the C++ personality routine, which the unwinder calls
// for every frame with something to clean up. That covers nb::gil_scoped_release and every call
// into Python alike.

#include <unistd.h>
#include <unwind.h>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

_Unwind_Reason_Code __real___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* context);

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* context) {
  if ((actions & _UA_FORCE_UNWIND) != 0) {
    while (true) pause();
  }
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
