#include "bernoulli.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>

#include "kiln/base/error.h"
#include "torch_abi.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

constexpr size_t kWords = torch_abi::Engine::kWords;
constexpr size_t kLag = 397;
using Words = std::array<uint32_t, kWords>;

[[gnu::always_inline]] inline uint32_t Mix(uint32_t own, uint32_t next, uint32_t lagged) {
  const uint32_t joined = (own & 0x80000000) | (next & 0x7fffffff);
  return lagged ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0df);
}

[[gnu::always_inline]] inline void Twist(Words& w) {
  for (size_t i = 0; i < kWords - kLag; ++i) w[i] = Mix(w[i], w[i + 1], w[i + kLag]);
  for (size_t i = kWords - kLag; i < kWords - 1; ++i) {
    w[i] = Mix(w[i], w[i + 1], w[i + kLag - kWords]);
  }
  w[kWords - 1] = Mix(w[kWords - 1], w[0], w[kLag - 1]);
}

[[gnu::always_inline]] inline uint32_t Temper(uint32_t y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

// An element takes two words, the high one first, and is set if their low 53 bits are below
// `bound`. Returns how many of `words` are then used.
#ifdef __x86_64__
[[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#endif
size_t Draw(Words& words, size_t used, uint64_t bound, uint8_t* __restrict mask, size_t count) {
  const auto high_bound = static_cast<uint32_t>(bound >> 32);
  const auto low_bound = static_cast<uint32_t>(bound);
  std::array<uint32_t, 8 * kWords> drawn;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (size_t done = 0; done < count; done += drawn.size() / 2) {
    const size_t wanted = std::min(drawn.size(), 2 * (count - done));
    for (size_t filled = 0; filled < wanted;) {
      if (used == kWords) {
        Twist(words);
        used = 0;
      }
      const size_t taken = std::min(kWords - used, wanted - filled);
      for (size_t i = 0; i < taken; ++i) drawn[filled + i] = Temper(words[used + i]);
      used += taken;
      filled += taken;
    }
    for (size_t i = 0; i < wanted / 2; ++i) {
      const uint32_t high = drawn[2 * i] & 0x1fffff;
      mask[done + i] = high < high_bound + static_cast<uint32_t>(drawn[2 * i + 1] < low_bound);
    }
  }
  return used;
}

}  // namespace

void DrawBernoulli(nb::handle generator, double p, std::span<uint8_t> mask) {
  const torch_abi::Functions& torch = torch_abi::Functions::Get();
  if (!generator.attr("device").attr("type").equal(nb::str("cpu"))) {
    Invalid("the generator is not the host's");
  }
  if (!(p >= 0 && p <= 1)) Invalid("a probability is from 0 to 1, not {}", p);
  if (mask.empty()) return;
  torch_abi::Generator& source = torch_abi::GeneratorOf(generator);
  const auto bound = static_cast<uint64_t>(std::ceil(std::ldexp(p, 53)));

  const nb::gil_scoped_release unlocked;
  const std::scoped_lock lock(source.mutex);
  torch_abi::Engine engine = torch.engine(source);
  engine.next = Draw(engine.words, kWords + 1 - engine.left, bound, mask.data(), mask.size());
  engine.left = static_cast<int32_t>(kWords + 1 - engine.next);
  torch.set_engine(source, engine);
}

}  // namespace kiln::python
