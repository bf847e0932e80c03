#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>

#include "kiln/base/setting.h"

namespace kiln::cli::doctor {

// Prints findings as they come, so that a crash in a driver leaves those before it.
class Checkup {
 public:
  explicit Checkup(Duration patience) : patience_(patience) {}

  Duration patience() const { return patience_; }

  static void Note(std::string_view topic, std::string_view fact);
  void Problem(std::string_view topic, std::string_view cause, std::string_view remedy);

  // Gives what `step` returns or throws. A driver or a file system can block for ever, so after
  // patience() it throws kUnavailable and leaves `step` running, which must own all that it uses.
  template <typename Step, typename Result = std::invoke_result_t<Step>>
  Result Await(Step step) {
    const auto result = std::make_shared<Result>();
    AwaitEnd([result, step = std::move(step)] { *result = step(); });
    return std::move(*result);
  }

  // Notes the fact that `step` gives, or else its failure as a problem. True if it was a fact.
  bool Check(std::string_view topic, std::string_view remedy, std::function<std::string()> step);

  // Prints the verdict. If there was a problem, the process exits with status 1.
  void Conclude() const;

 private:
  void AwaitEnd(std::function<void()> step) const;

  const Duration patience_;
  int problems_ = 0;
};

}  // namespace kiln::cli::doctor
