#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/base/format.h"
#include "kiln/base/setting.h"

namespace kiln::cli {

// One option ("--cache-dir") or positional argument ("GRAPH") of a command. An option that the
// command line does not give is read from the environment (KILN_CACHE_DIR).
struct Flag {
  std::string name;
  std::string placeholder;  // Empty for a switch.
  std::string help;
  std::function<void(const std::string& source, const std::string& text)> set;
  bool repeats = false;
  bool required = false;
  std::function<std::string()> show;  // The value that it has now.

  void Required() { required = true; }
  bool is_positional() const { return !name.starts_with("--"); }
  // "--cache-dir" gives "KILN_CACHE_DIR".
  std::string Variable() const;
};

// A value as a user could write it.
std::string ShowSetting(const std::string& value);
std::string ShowSetting(int value);
std::string ShowSetting(Duration value);
std::string ShowSetting(ByteSize value);

// The values of an option that repeats. A variable cannot, so commas part them too.
std::vector<std::string> SplitAtCommas(const std::vector<std::string>& texts);

// What a command accepts, as plain data: CLI11 is slow to compile, so only main.cc sees it. The
// variables must outlive the parse.
class Flags {
 public:
  // `T` is a type that ParseSetting reads.
  template <typename T>
  Flag& Option(const std::string& name, const std::string& placeholder, T& value,
               const std::string& help) {
    const auto set = [&value](const std::string& source, const std::string& text) {
      ParseSetting(source, text, value);
    };
    return flags_.emplace_back(
        Flag{name, placeholder, help, set, false, false, [&value] { return ShowSetting(value); }});
  }

  // An option that may be given many times.
  Flag& Option(const std::string& name, const std::string& placeholder,
               std::vector<std::string>& values, const std::string& help) {
    const auto set = [&values](const std::string& /*source*/, const std::string& text) {
      values.push_back(text);
    };
    return flags_.emplace_back(Flag{name, placeholder, help, set, /*repeats=*/true, false,
                                    [&values] { return Join(values, ","); }});
  }

  Flag& Switch(const std::string& name, bool& value, const std::string& help) {
    return Option(name, "", value, help);
  }

  // A string, or a vector of them that takes the remaining arguments.
  template <typename T>
  Flag& Positional(const std::string& name, T& value, const std::string& help) {
    return Option(name, "", value, help);
  }

  const std::vector<Flag>& all() const { return flags_; }

 private:
  std::vector<Flag> flags_;
};

}  // namespace kiln::cli
