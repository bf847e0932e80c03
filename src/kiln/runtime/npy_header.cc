#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <string>

#include "kiln/base/error.h"
#include "kiln/runtime/npy.h"

namespace kiln {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kLongestHeader = 1 << 20;

// The codes that kiln writes, by DType.
constexpr std::array<std::string_view, kTensorDTypeCount> kCodes = {
    "f8", "f4", "f2", "u2", "u1", "u1", "i1", "i2",
    "i4", "i8", "u1", "u2", "u4", "u8", "c8", "c16"};

std::optional<DType> DTypeOf(std::string_view code, std::optional<DType> expected) {
  if (expected && kCodes[static_cast<size_t>(*expected)] == code) return expected;
  if (code == "b1" || code == "u1") return kU8;
  if (code == "u2") return kU16;
  // What NumPy writes for the types of ml_dtypes.
  if (code == "V2") return kBF16;
  if (code == "V1") return kF8E4M3FN;
  if (code == "f1") return kF8E5M2;
  const auto* found = std::ranges::find(kCodes, code);
  if (found == kCodes.end()) return std::nullopt;
  return static_cast<DType>(found - kCodes.begin());
}

// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  NpyHeader Parse(std::optional<DType> expected) {
    NpyHeader header;
    std::set<std::string_view> keys;
    Expect("{");
    ReadItems("}", [&] {
      const std::string_view key = ReadString();
      Expect(":");
      if (key == "descr") {
        ReadDescription(expected, header);
      } else if (key == "fortran_order") {
        header.fortran_order = Accept("True");
        if (!header.fortran_order) Expect("False");
      } else if (key == "shape" && !keys.contains(key)) {
        Expect("(");
        ReadItems(")", [&] { header.shape.push_back(ReadExtent()); });
      } else {
        Damaged();
      }
      keys.insert(key);
    });
    SkipSpace();
    if (keys.size() != 3 || !rest_.empty()) Damaged();
    return header;
  }

 private:
  [[noreturn]] void Damaged() const {
    Invalid("the .npy header is damaged {}", rest_.empty() ? "at its end" : "at " + Quote(rest_));
  }

  void SkipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool Accept(std::string_view token) {
    SkipSpace();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Damaged();
  }

  void ReadItems(std::string_view closer, auto read_item) {
    while (!Accept(closer)) {
      read_item();
      if (!Accept(",")) return Expect(closer);
    }
  }

  std::string_view ReadString() {
    const bool single = Accept("'");
    if (!single) Expect("\"");
    const size_t length = rest_.find(single ? '\'' : '"');
    if (length == std::string_view::npos) Damaged();
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return text;
  }

  int64_t ReadExtent() {
    SkipSpace();
    int64_t extent = 0;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), extent);
    if (error != std::errc()) Damaged();
    rest_.remove_prefix(end - rest_.begin());
    Accept("L");  // From Python 2.
    return extent;
  }

  void ReadDescription(std::optional<DType> expected, NpyHeader& header) {
    if (Accept("[")) Invalid("the array has a structured dtype: save one field of it");
    const std::string_view description = ReadString();
    const bool has_order = description.find_first_of("<>|=") == 0;
    const std::optional<DType> dtype = DTypeOf(description.substr(has_order ? 1 : 0), expected);
    if (!dtype) Invalid("the array has dtype {}, which kiln lacks", Quote(description));
    header.dtype = *dtype;
    header.big_endian = description.starts_with('>');
  }

  std::string_view rest_;
};

std::string ReadBytes(std::istream& stream, size_t count) {
  std::string bytes(count, '\0');
  if (!stream.read(bytes.data(), static_cast<std::streamsize>(count))) {
    Invalid("the file ends within its .npy header");
  }
  return bytes;
}

}  // namespace

NpyHeader ReadNpyHeader(std::istream& stream, std::optional<DType> expected) {
  const std::string magic = ReadBytes(stream, kMagic.size());
  if (magic.starts_with("PK")) Invalid("the file is an .npz archive: save one array with np.save");
  if (magic != kMagic) Invalid("the file is not in the .npy format");
  const std::string version = ReadBytes(stream, 2);
  const auto major = static_cast<uint8_t>(version[0]);
  if (major < 1 || major > 3 || version[1] != 0) {
    Invalid("the file has .npy format {}.{}, but kiln reads 1.0 to 3.0", major,
            static_cast<uint8_t>(version[1]));
  }
  const std::string length_bytes = ReadBytes(stream, major == 1 ? 2 : 4);
  uint32_t length = 0;
  length_bytes.copy(reinterpret_cast<char*>(&length), length_bytes.size());
  if (length > kLongestHeader) Invalid("the .npy header claims {} bytes: it is damaged", length);
  NpyHeader header = HeaderParser(ReadBytes(stream, length)).Parse(expected);
  if (header.shape.size() > KILN_MAX_RANK) {
    Invalid("the array has rank {}, but the limit is {}", header.shape.size(), KILN_MAX_RANK);
  }
  if (!CheckedElementCount(header.shape)) {
    Invalid("the array has shape {}, but a tensor has from 0 to 2^48 - 1 elements",
            ListToString(header.shape));
  }
  return header;
}

void WriteNpyHeader(std::ostream& stream, DType dtype, std::span<const int64_t> shape) {
  constexpr size_t kPrefixBytes = kMagic.size() + 4;
  constexpr size_t kDataAlignment = 64;
  std::string extents;
  for (const int64_t extent : shape) extents += Format("{}, ", extent);
  std::string text =
      Format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
             SizeOf(dtype) == 1 ? '|' : '<', kCodes[static_cast<size_t>(dtype)], extents);
  text.append(kDataAlignment - 1 - (kPrefixBytes + text.size()) % kDataAlignment, ' ');
  text += '\n';
  stream << kMagic << '\1' << '\0' << static_cast<char>(text.size() & 0xff)
         << static_cast<char>(text.size() >> 8) << text;
}

}  // namespace kiln
