#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "kiln/graph/program.h"
#include "kiln/runtime/array.h"

namespace kiln::bench {

// Runs one graph's kernels on the same tensors.
class Timer {
 public:
  explicit Timer(const Target& target);

  // Integer inputs lie below `id_bound`.
  void Prepare(const ProgramSignature& signature, int64_t id_bound);

  struct Result {
    double microseconds = 0;
    bool agrees = true;  // With the first kernel since Prepare().
  };
  Result Run(const Kernel& kernel);

 private:
  std::byte* Take(DType dtype, size_t bytes);
  double Time(const std::function<void()>& launch, int repeats) const;
  void Copy(void* to, const void* from, size_t bytes) const;
  std::vector<std::span<std::byte>> Windows(const DLTensor& output) const;

  DLDevice device_;
  std::map<DType, Array>
      pools_;  // Of random numbers. That of u8 holds the outputs and the scratch.
  std::map<DType, size_t> taken_;
  std::vector<Array> ids_;
  std::deque<std::vector<int64_t>> shapes_;
  std::vector<DLTensor> inputs_;
  std::vector<DLTensor> outputs_;
  std::vector<Number> scalars_;
  std::vector<double> expected_;
};

}  // namespace kiln::bench
