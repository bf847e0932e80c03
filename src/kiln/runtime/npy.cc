#include "kiln/runtime/npy.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "kiln/base/error.h"

namespace kiln {
namespace {

// Calls `visit` with a value of an unsigned type of that size.
void WithWord(int bytes, auto visit) {
  if (bytes == 1) visit(uint8_t{});
  if (bytes == 2) visit(uint16_t{});
  if (bytes == 4) visit(uint32_t{});
  if (bytes == 8) visit(uint64_t{});
  if (bytes == 16) visit(__uint128_t{});
}

void SwapBytes(const Array& array) {
  WithWord(SizeOf(ComponentType(array.dtype())), [&]<typename Word>(Word) {
    for (Word& word : array.elements<Word>()) {
      word =
          static_cast<Word>(__builtin_bswap64(word) >> (64 - 8 * std::min<int>(sizeof(Word), 8)));
    }
  });
}

// Turns column-major elements into row-major ones. The first axis is contiguous in `from` and the
// last in `to`, so those two are walked in tiles.
template <typename Word>
void ReverseAxes(std::span<const int64_t> shape, std::span<const Word> from, std::span<Word> to) {
  constexpr int64_t kTile = 32;
  const int64_t rows = shape.front();
  const int64_t columns = shape.back();
  const int64_t planes = std::ssize(from) / (rows * columns);
  for (int64_t from_plane = 0; from_plane < planes; ++from_plane) {
    int64_t to_plane = 0;
    int64_t rest = from_plane;
    for (const int64_t extent : shape.subspan(1, shape.size() - 2)) {
      to_plane = to_plane * extent + rest % extent;
      rest /= extent;
    }
    for (int64_t top = 0; top < rows; top += kTile) {
      for (int64_t left = 0; left < columns; left += kTile) {
        for (int64_t row = top; row < std::min(top + kTile, rows); ++row) {
          for (int64_t column = left; column < std::min(left + kTile, columns); ++column) {
            to[(row * planes + to_plane) * columns + column] =
                from[(column * planes + from_plane) * rows + row];
          }
        }
      }
    }
  }
}

Array ToRowMajor(const Array& array) {
  if (array.shape().size() < 2 || array.bytes().empty()) return array;
  Array result(array.dtype(), array.shape());
  WithWord(SizeOf(array.dtype()), [&]<typename Word>(Word) {
    ReverseAxes<Word>(array.shape(), array.elements<Word>(), result.elements<Word>());
  });
  return result;
}

// Nothing for a pipe.
std::optional<std::streamoff> BytesLeft(std::istream& stream) {
  const std::streampos here = stream.tellg();
  if (here < 0) return std::nullopt;
  const std::streampos end = stream.seekg(0, std::ios::end).tellg();
  stream.seekg(here);
  return end - here;
}

auto ReadFile(const std::filesystem::path& path, auto read) {
  try {
    std::ifstream stream(path, std::ios::binary);
    if (!stream) Invalid("cannot open the file: {}", std::strerror(errno));
    if (std::filesystem::is_directory(path)) Invalid("it is a folder, not a .npy file");
    return read(stream);
  } catch (const Error& error) {
    Fail(error.code(), "{}: {}", path.string(), error.what());
  }
}

}  // namespace

Array ReadNpy(std::istream& stream, std::optional<DType> expected) {
  const NpyHeader header = ReadNpyHeader(stream, expected);
  const auto bytes = static_cast<std::streamsize>(ByteCount(header.dtype, header.shape));
  const auto refuse_size = [&](std::string_view found) {
    Invalid("the file holds {} bytes of data, but its header's {} {} takes {}", found,
            NameOf(header.dtype), ListToString(header.shape), bytes);
  };
  if (const auto left = BytesLeft(stream); left && *left != bytes) refuse_size(Format("{}", *left));
  const Array array(header.dtype, header.shape);
  if (!stream.read(array.elements<char>().data(), bytes)) refuse_size("fewer");
  if (stream.peek() != std::istream::traits_type::eof()) refuse_size("more");
  if (header.big_endian) SwapBytes(array);
  return header.fortran_order ? ToRowMajor(array) : array;
}

NpyHeader ReadNpyHeader(const std::filesystem::path& path) {
  return ReadFile(path, [](std::istream& stream) { return ReadNpyHeader(stream); });
}

Array ReadNpy(const std::filesystem::path& path, std::optional<DType> expected) {
  return ReadFile(path, [&](std::istream& stream) { return ReadNpy(stream, expected); });
}

void WriteNpy(std::ostream& stream, const Array& array) {
  WriteNpyHeader(stream, array.dtype(), array.shape());
  const Array on_host = array.To(kCpuDevice);
  stream.write(on_host.elements<char>().data(), std::ssize(on_host.bytes()));
}

}  // namespace kiln
