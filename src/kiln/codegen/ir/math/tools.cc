#include <string>

#include "kiln/codegen/ir/math/functions.h"

namespace kiln::ir {

Value Polynomial(Value x, std::span<const double> coefficients) {
  Value sum = Like(x, coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = MulAdd(sum, x, coefficients[i]);
  return sum;
}

Value Polynomial(Value x, std::span<const double> for_f32, std::span<const double> for_f64) {
  return Polynomial(x, x.dtype() == kF32 ? for_f32 : for_f64);
}

Value Intrinsic(std::string_view name, std::initializer_list<Value> operands) {
  return Call(std::string(name), operands);
}

Value Library(std::string_view name, std::initializer_list<Value> operands) {
  return Call(std::string(name) + (operands.begin()->dtype() == kF32 ? "f" : ""), operands);
}

Value ColdLibrary(std::string_view name, std::initializer_list<Value> operands) {
  return Library((OnCuda(*operands.begin()) ? "cold_" : "") + std::string(name), operands);
}

Value Unless(Value condition, Value usual, const std::function<Value()>& unusual) {
  Builder& builder = usual.builder();
  const Variable result = builder.Var(usual);
  builder.If(AnyLane(condition), [&] { result.Set(Select(condition, unusual(), usual)); });
  return result.Get();
}

}  // namespace kiln::ir
