#pragma once

#include <catch2/catch_test_macros.hpp>
#include <string>
#include <string_view>

#include "kiln/codegen/print.h"
#include "kiln/codegen/verify.h"

namespace kiln::test {

inline constexpr std::string_view kGpu = "cuda:sm_90";
inline constexpr std::string_view kAvx2 = "host:x86-64-v3";

// Stages written by hand, all over one shape.
struct Handmade {
  Handmade(std::string_view target, Shape shape)
      : shape(std::move(shape)), plan(Target::Parse(target), /*symbol_count=*/1) {}

  Stage& Add(Stage stage) {
    stage.shape = shape;
    return program.sections[0].stages.emplace_back(std::move(stage));
  }

  Store Temporary(DType dtype, AxisSet folded = 0) {
    const Shape kept = Restrict(shape, ~folded);
    return {plan.AddTemporary(dtype, ElementCount(kept)), DenseOffset(terms, kept)};
  }

  TermId Load(const Store& store) {
    return terms.Load(store.buffer, plan.ElementType(store.buffer), store.offset);
  }

  TermId Input(DType dtype = kF32, const Shape& strides = {}) {
    return Load({plan.AddInput({dtype, shape}),
                 Dot(terms.Axes(shape), strides.empty() ? DenseStrides(shape) : strides)});
  }

  // Gives the last total.
  TermId Fold(Monoid monoid, AxisSet folded, const std::vector<TermId>& values) {
    Stage fold{.kind = Stage::Kind::kFold, .folded = folded, .values = values, .monoid = monoid};
    for (const TermId value : values) fold.totals.push_back(Temporary(terms[value].dtype, folded));
    return Load(Add(fold).totals.back());
  }

  void Output(TermId value) {
    const BufferId output = plan.AddOutput({terms[value].dtype, shape});
    Add({.values = {value}, .stores = {{output, DenseOffset(terms, shape)}}});
  }

  template <typename... Operands>
  TermId operator()(Op op, Operands... operands) {
    return terms.Apply(op, {operands...});
  }

  // The verified program, with a line break before it so that a test's text lines up.
  std::string After(std::initializer_list<void (*)(LoweredProgram&)> passes) {
    for (const auto pass : passes) pass(program);
    Verify(program);
    return "\n" + ToString(program);
  }

  Shape shape;
  Terms terms;
  PlanBuilder plan;
  LoweredProgram program{terms, plan, {Section{}}};
};

}  // namespace kiln::test
