#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "kiln/base/error.h"

namespace kiln {

// Reads little-endian, unaligned fields. Each read names its field, for the error if bytes run out.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  size_t remaining() const { return rest_.size(); }

  std::string_view Bytes(size_t count, std::string_view field) {
    if (count > rest_.size()) {
      Invalid("too short: {} needs {} bytes, and {} are left", field, count, rest_.size());
    }
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  template <typename T>
  T Read(std::string_view field) {
    static_assert(std::endian::native == std::endian::little);
    T value;
    const std::string_view bytes = Bytes(sizeof(T), field);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  // A count of entries that each take at least `entry_bytes`, so that it is safe to allocate for.
  template <typename Count>
  size_t ReadCount(size_t entry_bytes, std::string_view field) {
    const size_t count = Read<Count>(field);
    if (count * entry_bytes > rest_.size()) {
      Invalid("too short: {} counts {} entries, and {} bytes are left", field, count, rest_.size());
    }
    return count;
  }

  template <typename Count, typename T>
  std::vector<T> ReadList(std::string_view field) {
    std::vector<T> list(ReadCount<Count>(sizeof(T), field));
    for (T& entry : list) entry = Read<T>(field);
    return list;
  }

  template <typename Count>
  std::string_view ReadString(std::string_view field) {
    return Bytes(Read<Count>(field), field);
  }

  // One byte, which must be within [first, last].
  int ReadCode(int first, int last, std::string_view field) {
    const int code = Read<uint8_t>(field);
    if (code < first || code > last) {
      Invalid("{} is {}, but must be from {} to {}", field, code, first, last);
    }
    return code;
  }

  bool ReadFlag(std::string_view field) { return ReadCode(0, 1, field) == 1; }

  void ExpectEnd() const {
    if (!rest_.empty()) Invalid("too long: {} bytes are left over", rest_.size());
  }

 private:
  std::string_view rest_;
};

}  // namespace kiln
