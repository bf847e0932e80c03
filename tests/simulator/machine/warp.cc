#include "tests/simulator/machine/warp.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace kiln::simulator {

Words Warp::Read(Register scalar) const {
  Words words;
  WithWord(SizeOf(scalar.type.dtype), [&]<typename T>(T) {
    if (IsSigned(scalar.type.dtype)) {
      std::copy_n(At<std::make_signed_t<T>>(scalar), kWarpSize, words.begin());
    } else {
      std::copy_n(At<T>(scalar), kWarpSize, words.begin());
    }
  });
  return words;
}

void Warp::Write(Register scalar, const Words& words) const {
  WithWord(SizeOf(scalar.type.dtype), [&]<typename T>(T) {
    T* to = At<T>(scalar);
    ForEachThread(active, [&](int thread) { to[thread] = static_cast<T>(words[thread]); });
  });
}

void Warp::Assign(Register to, Register from) const {
  if (active == threads) {
    std::memcpy(At(to), At(from), to.bytes());
    return;
  }
  for (int lane = 0; lane < to.type.lanes; ++lane) Write(to.Lane(lane), Read(from.Lane(lane)));
}

Mask Warp::Where(Register predicate) const {
  constexpr uint64_t kGatherLowBits = 0x0102040810204080;
  Mask holds = 0;
  for (int first = 0; first < kWarpSize; first += 8) {
    uint64_t bytes = 0;
    std::memcpy(&bytes, At(predicate) + first, sizeof(bytes));
    holds |= static_cast<Mask>((bytes & 0x0101010101010101) * kGatherLowBits >> 56) << first;
  }
  return holds & active;
}

void Warp::RequireAllThreads() const {
  if (active == threads) return;
  throw Offence{std::countr_zero(threads & ~active),
                "does not get here, though others of its warp do"};
}

}  // namespace kiln::simulator
