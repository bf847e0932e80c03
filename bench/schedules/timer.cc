#include "timer.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "kiln/base/rounding.h"
#include "kiln/runtime/cuda/driver.h"

namespace kiln::bench {
namespace {

constexpr size_t kWindowBytes = 16 << 10;
constexpr size_t kBlockerBytes = 256 << 20;

double NumberAt(DType dtype, const std::byte* at) {
  uint64_t bits = 0;
  std::memcpy(&bits, at, SizeOf(dtype));
  if (dtype == kF32 || dtype == kBF16)
    return std::bit_cast<float>(static_cast<uint32_t>(bits << (32 - BitsOf(dtype))));
  return dtype == kF64 ? std::bit_cast<double>(bits) : static_cast<double>(bits);
}

}  // namespace

Timer::Timer(const Target& target) : device_(target.is_cuda() ? DLDevice{kDLCUDA, 0} : kCpuDevice) {
  const int64_t pool_bytes = target.is_cuda() ? int64_t{2} << 30 : int64_t{384} << 20;
  pools_.emplace(kU8, Array(kU8, std::array{2 * pool_bytes}, device_));
  if (target.is_cuda()) {
    const cuda::Driver& driver = cuda::Driver::Get();
    CUcontext context = nullptr;
    driver.Check(driver.cuDevicePrimaryCtxRetain(&context, 0), "find the GPU");
    driver.Check(driver.cuCtxPushCurrent(context), "use the GPU");
  }
  // A prime count, so that no row repeats another.
  constexpr size_t kPattern = 1'000'003;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const DType dtype : {kF32, kBF16}) {
    std::vector<std::byte> pattern(kPattern * SizeOf(dtype));
    for (size_t i = 0; i < kPattern; ++i) {
      const uint32_t bits =
          std::bit_cast<uint32_t>(std::uniform_real_distribution(0.1F, 1.0F)(random)) >>
          (32 - BitsOf(dtype));
      std::memcpy(&pattern[i * SizeOf(dtype)], &bits, SizeOf(dtype));
    }
    const std::span pool =
        pools_.emplace(dtype, Array(kU8, std::array{pool_bytes}, device_)).first->second.bytes();
    Copy(pool.data(), pattern.data(), pattern.size());
    for (size_t filled = pattern.size(); filled < pool.size(); filled *= 2) {
      Copy(&pool[filled], pool.data(), std::min(filled, pool.size() - filled));
    }
  }
}

void Timer::Copy(void* to, const void* from, size_t bytes) const {
  if (device_.device_type == kDLCPU) {
    std::memcpy(to, from, bytes);
    return;
  }
  const cuda::Driver& driver = cuda::Driver::Get();
  driver.Check(driver.cuMemcpy(reinterpret_cast<CUdeviceptr>(to),
                               reinterpret_cast<CUdeviceptr>(from), bytes),
               "copy");
}

std::byte* Timer::Take(DType dtype, size_t bytes) {
  const std::span pool = pools_.at(dtype).bytes();
  const size_t start =
      std::exchange(taken_[dtype], taken_[dtype] + RoundUp(bytes, size_t{4096}) + 512);
  if (start + bytes > pool.size()) Invalid("the tensors need more than {} bytes", pool.size());
  return &pool[start];
}

void Timer::Prepare(const ProgramSignature& signature, int64_t id_bound) {
  taken_ = {{kU8, kBlockerBytes}};
  ids_.clear();
  shapes_.clear();
  inputs_.clear();
  outputs_.clear();
  expected_.clear();
  scalars_.assign(signature.scalar_count, 0.5);
  const auto shape_of = [&](const TensorType& type) -> const std::vector<int64_t>& {
    std::vector<int64_t>& shape = shapes_.emplace_back();
    for (const Extent& extent : type.shape) shape.push_back(extent.constant());
    return shape;
  };
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [name, type] : signature.inputs) {
    const std::vector<int64_t>& shape = shape_of(type);
    if (type.dtype != kI64) {
      inputs_.push_back(
          DenseTensor(Take(type.dtype, ByteCount(type.dtype, shape)), type.dtype, shape, device_));
      continue;
    }
    const Array ids(kI64, shape);
    for (int64_t& id : ids.elements<int64_t>()) id = static_cast<int64_t>(random() % id_bound);
    inputs_.push_back(
        DenseTensor(ids_.emplace_back(ids.To(device_)).bytes().data(), kI64, shape, device_));
  }
  for (const auto& [name, type] : signature.outputs) {
    const std::vector<int64_t>& shape = shape_of(type);
    outputs_.push_back(
        DenseTensor(Take(kU8, ByteCount(type.dtype, shape)), type.dtype, shape, device_));
  }
}

// Whole outputs would take longer to compare than to make.
std::vector<std::span<std::byte>> Timer::Windows(const DLTensor& output) const {
  const std::span all(static_cast<std::byte*>(output.data),
                      ByteCount(*FromDLPack(output.dtype), ShapeOf(output)));
  if (all.size() <= 3 * kWindowBytes) return {all};
  return {all.first(kWindowBytes), all.subspan(all.size() / 24 * 8, kWindowBytes),
          all.last(kWindowBytes)};
}

double Timer::Time(const std::function<void()>& launch, int repeats) const {
  if (device_.device_type == kDLCPU) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) launch();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
               .count() /
           repeats;
  }
  const cuda::Driver& driver = cuda::Driver::Get();
  static const auto elapsed = reinterpret_cast<CUresult (*)(float*, CUevent, CUevent)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuEventElapsedTime"));
  std::array<CUevent, 2> events{};
  for (CUevent& event : events) driver.Check(driver.cuEventCreate(&event, 0), "make an event");
  // While the GPU clears this, the launches queue up, so their own cost stays out of the time.
  driver.cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(pools_.at(kU8).bytes().data()), 0,
                         kBlockerBytes, nullptr);
  launch();
  driver.cuEventRecord(events[0], nullptr);
  for (int i = 0; i < repeats; ++i) launch();
  driver.cuEventRecord(events[1], nullptr);
  driver.Check(driver.cuEventSynchronize(events[1]), "run the kernel");
  float milliseconds = 0;
  elapsed(&milliseconds, events[0], events[1]);
  for (CUevent event : events) driver.cuEventDestroy(event);
  return milliseconds * 1e3 / repeats;
}

Timer::Result Timer::Run(const Kernel& kernel) {
  const std::vector<std::byte> poison(3 * kWindowBytes, std::byte{0xff});
  for (const DLTensor& output : outputs_) {
    for (const std::span window : Windows(output))
      Copy(window.data(), poison.data(), window.size());
  }
  const std::span scratch = pools_.at(kU8).bytes().subspan(taken_[kU8]);
  const auto launch = [&] {
    kernel.Launch(inputs_, outputs_, {.scalars = scalars_, .scratch = scratch});
  };
  launch();
  Result result{Time(launch, 1)};
  const bool is_cuda = device_.device_type == kDLCUDA;
  const int repeats = std::clamp(static_cast<int>((is_cuda ? 250 : 500) / result.microseconds), 1,
                                 is_cuda ? 6 : 100);
  for (int turn = 0; turn < (is_cuda ? 2 : 4) && result.microseconds * turn < 20'000; ++turn) {
    const double time = Time(launch, repeats);
    result.microseconds = turn == 0 && repeats > 1 ? time : std::min(result.microseconds, time);
  }

  std::vector<double> numbers;
  for (const DLTensor& output : outputs_) {
    const DType dtype = *FromDLPack(output.dtype);
    for (const std::span window : Windows(output)) {
      std::vector<std::byte> bytes(window.size());
      Copy(bytes.data(), window.data(), bytes.size());
      for (size_t at = 0; at < bytes.size(); at += SizeOf(dtype))
        numbers.push_back(NumberAt(dtype, &bytes[at]));
    }
  }
  if (expected_.empty()) expected_ = numbers;
  result.agrees = std::ranges::equal(numbers, expected_, [](double a, double b) {
    return a == b || std::abs(a - b) <= 0.02 * std::abs(b) + 0.01;
  });
  return result;
}

}  // namespace kiln::bench
