#pragma once

#include <cstdint>
#include <filesystem>
#include <istream>
#include <optional>
#include <ostream>
#include <vector>

#include "kiln/runtime/array.h"

namespace kiln {

// NumPy's .npy files, formats 1 to 3. The format has no code for bf16 or fp8, so their bits travel
// as unsigned integers, or as the opaque bytes that ml_dtypes arrays are saved as. Bool is a mask.
// Damaged or unsupported contents throw kInvalid.

struct NpyHeader {
  DType dtype = kF32;
  std::vector<int64_t> shape;
  bool fortran_order = false;
  bool big_endian = false;
};

// A file that carries the bits of `expected` gets that dtype; any other keeps its own.
NpyHeader ReadNpyHeader(std::istream& stream, std::optional<DType> expected = {});

// Gives a row-major, little-endian array on the host.
Array ReadNpy(std::istream& stream, std::optional<DType> expected = {});

// The same, with messages that name the file.
NpyHeader ReadNpyHeader(const std::filesystem::path& path);
Array ReadNpy(const std::filesystem::path& path, std::optional<DType> expected = {});

void WriteNpyHeader(std::ostream& stream, DType dtype, std::span<const int64_t> shape);
void WriteNpy(std::ostream& stream, const Array& array);

}  // namespace kiln
