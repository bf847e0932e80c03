#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "kiln/base/format.h"

namespace kiln::test {

// Little-endian fields, one after another. A string gives its bytes as they are.
template <typename... Fields>
std::string Bytes(const Fields&... fields) {
  std::string bytes;
  [[maybe_unused]] const auto append = [&]<typename T>(const T& field) {
    if constexpr (std::is_arithmetic_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&field), sizeof(T));
    } else {
      bytes += field;
    }
  };
  (append(fields), ...);
  return bytes;
}

template <typename Count, typename List>
std::string Counted(const List& list) {
  std::string bytes = Bytes(static_cast<Count>(list.size()));
  for (const auto& entry : list) bytes += Bytes(entry);
  return bytes;
}

template <typename... Fields>
std::string FuelBlob(const Fields&... fields) {
  return Counted<uint32_t>(Bytes(fields...));
}

inline std::string Hex(std::string_view bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) hex += Format("{:02x}", byte);
  return hex;
}

// Writes a region as it is told to, canonical or not. The last node is the root.
class RegionWriter {
 public:
  explicit RegionWriter(uint32_t input_count) : input_count_(input_count) {}

  uint32_t Bind(uint32_t input) {
    nodes_.push_back(Bytes(uint8_t{0}, input));
    return nodes_.size() - 1;
  }

  // `roles` alternates roles and dtypes.
  uint32_t Apply(std::string_view op, const std::vector<uint32_t>& operands,
                 std::string_view blob = "", const std::vector<std::string_view>& roles = {}) {
    std::string node = Bytes(uint8_t{1}, Counted<uint16_t>(op));
    root_flag_ = node.size();
    node += Bytes(uint8_t{0}, Counted<uint16_t>(blob), static_cast<uint16_t>(roles.size() / 2));
    for (const std::string_view token : roles) node += Counted<uint16_t>(token);
    nodes_.push_back(node + Counted<uint16_t>(operands));
    return nodes_.size() - 1;
  }

  void Extract(const std::vector<uint16_t>& path, uint32_t slot) {
    extracts_.push_back(Bytes(Counted<uint16_t>(path), slot));
  }

  std::string Finish() const {
    std::vector<std::string> nodes = nodes_;
    nodes.back()[root_flag_] = 1;
    const std::string version = Counted<uint16_t>(std::string_view("1"));
    return Bytes("KGRM", uint16_t{1}, input_count_, version, version, Counted<uint32_t>(nodes),
                 Counted<uint16_t>(extracts_));
  }

 private:
  uint32_t input_count_;
  std::vector<std::string> nodes_;
  std::vector<std::string> extracts_;
  size_t root_flag_ = 0;
};

}  // namespace kiln::test
