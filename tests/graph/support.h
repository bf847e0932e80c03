#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <string_view>

#include "kiln/base/error.h"
#include "kiln/graph/program.h"

namespace kiln::test {

using Catch::Matchers::ContainsSubstring;

// A graph over a few standard inputs, whose output is the node "y". Single quotes stand for double.
inline std::string GraphText(std::string_view nodes) {
  std::string text = Format(R"({{'inputs': [
      {{'name': 'a', 'dtype': 'f32', 'shape': [2, 3]}}, {{'name': 'x', 'dtype': 'f32', 'shape': ['n', 3]}},
      {{'name': 'h', 'dtype': 'bf16', 'shape': [3]}}, {{'name': 'i', 'dtype': 'i64', 'shape': [3]}}],
    'nodes': [{}], 'outputs': ['y']}})",
                            nodes);
  for (char& letter : text) letter = letter == '\'' ? '"' : letter;
  return text;
}

inline Graph Parse(std::string_view nodes) { return std::get<Graph>(ParseJson(GraphText(nodes))); }
inline std::string HashOf(const Program& program) { return ToHex(Hash(program)); }
inline std::string HashOf(const char* nodes) { return HashOf(Parse(nodes)); }

// The message with which `work` refuses its input, or "accepted".
template <typename Work>
std::string Refusal(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    CHECK(error.code() == ErrorCode::kInvalid);
    CHECK(std::string_view(error.what()).find('\n') == std::string_view::npos);
    return error.what();
  }
  return "accepted";
}

}  // namespace kiln::test
