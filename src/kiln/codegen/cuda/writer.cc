#include "kiln/codegen/cuda/writer.h"

#include "kiln/base/format.h"

namespace kiln::cuda {
namespace {

std::string StringLiteral(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') literal += '\\';
    literal += c == '\n' ? 'n' : c;
  }
  return literal + '"';
}

}  // namespace

std::string PtxOperand(std::string_view modifier, DType dtype, const std::string& expression) {
  return Format("\"{}{}\"({}{})", modifier, Constraint(dtype), dtype == kBool ? "(u32)" : "",
                expression);
}

void Writer::Line(std::string_view statement) {
  output_->append(2 * depth_, ' ').append(statement).push_back('\n');
}

void Writer::Open(std::string_view header) {
  Line(Format("{} {{", header));
  ++depth_;
}

void Writer::Else() {
  --depth_;
  Open("} else");
}

void Writer::Close() {
  --depth_;
  Line("}");
}

Expressions Writer::Declare(DType dtype, const Expressions& initial) {
  Expressions names;
  Expressions declarators;
  for (const std::string& expression : initial) {
    names.push_back(Format("v{}", variable_count_++));
    declarators.push_back(expression.empty() ? names.back() : names.back() + " = " + expression);
  }
  Line(Format("{} {};", CType(dtype), Join(declarators)));
  return names;
}

Registers Writer::Declare(Registers initial) {
  initial.parts = Declare(initial.PartType(), initial.parts);
  return initial;
}

void Writer::Effect(std::string_view ptx, const Expressions& outputs, const Expressions& inputs,
                    bool touches_any_memory) {
  Line(Format("asm volatile({} : {} : {}{});", StringLiteral(ptx), Join(outputs), Join(inputs),
              touches_any_memory ? " : \"memory\"" : ""));
}

std::string Writer::Compute(DType dtype, std::string_view ptx, const Expressions& inputs) {
  std::string result = Format("v{}", variable_count_++);
  Line(Format("{} {}; asm({} : {} : {});", CType(dtype), result, StringLiteral(ptx),
              PtxOperand("=", dtype, result), Join(inputs)));
  return result;
}

void Writer::Release() {
  text_ += held_;
  held_.clear();
}

}  // namespace kiln::cuda
