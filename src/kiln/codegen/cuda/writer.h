#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kiln/codegen/cuda/registers.h"

namespace kiln::cuda {

// An operand of inline PTX, such as "=f"(x).
std::string PtxOperand(std::string_view modifier, DType dtype, const std::string& expression);

// Collects a function's statements.
class Writer {
 public:
  void Line(std::string_view statement);
  void Open(std::string_view header);
  void Else();
  void Close();

  // Declares a variable for each expression. An empty one leaves its variable undefined.
  Expressions Declare(DType dtype, const Expressions& initial);
  Registers Declare(Registers initial);

  // PTX that stays in order with all other such PTX, and runs even if its results go unused.
  void Effect(std::string_view ptx, const Expressions& outputs, const Expressions& inputs,
              bool touches_any_memory = false);
  // PTX whose one result, %0, depends only on its operands.
  std::string Compute(DType dtype, std::string_view ptx, const Expressions& inputs);

  // Between these two calls, statements are held back until Release().
  void BeginHolding() { output_ = &held_; }
  void EndHolding() { output_ = &text_; }
  void Release();

  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::string held_;
  std::string* output_ = &text_;
  int depth_ = 1;
  int variable_count_ = 0;
};

}  // namespace kiln::cuda
