#include "kiln/codegen/ir/builder.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>

#include "kiln/base/error.h"

namespace kiln::ir {
namespace {

int64_t Count(const Kernel& kernel, Opcode opcode) {
  return std::ranges::count(kernel.code, opcode, &Instruction::opcode);
}

TEST_CASE("identities hold for integers, and not for floats") {
  Builder builder(Target{});
  const Value n = builder.Argument(0, kI64);
  CHECK((n * 1 + 0).id() == n.id());
  CHECK((n + 3 - 3).id() == n.id());
  CHECK(((n + 1) * 4).id() == (4 * n + 4).id());
  CHECK(AsInteger(n - n) == 0);

  const Value x = builder.Argument(1, kF32);
  CHECK((x + 0.0).id() != x.id());
  CHECK(builder.Definition(x * 0.0).opcode == Opcode::kMul);
  CHECK(builder.Constant(kF32, 0.0).id() != builder.Constant(kF32, -0.0).id());
}

TEST_CASE("shuffles compose, and work on splats is done once") {
  Builder builder(Target{});
  const MemoryId memory = builder.Declare({.argument = 0});
  const Value parts[] = {builder.Load(memory, 0, 4), builder.Load(memory, 4, 4)};
  CHECK(Lanes(Concat(parts), 4, 4).id() == parts[1].id());
  const Value x = Lane(parts[0], 2);
  CHECK((Splat(x, 8) * 2.0).id() == Splat(x * 2.0, 8).id());
}

TEST_CASE("a value is reused only where it is in scope") {
  Builder builder(Target{});
  const Value n = builder.Argument(0, kI32);
  const Value outer = n * n;
  Value inner;
  builder.If(n > 0, [&] {
    CHECK((n * n).id() == outer.id());
    inner = n * 3;
  });
  CHECK((n * 3).id() != inner.id());
  CHECK_THROWS_AS(inner + n, Error);
  CHECK_THROWS_AS(n + builder.Argument(1, kI64), Error);
}

TEST_CASE("a variable is read afresh wherever paths join") {
  Builder builder(Target{});
  const Value n = builder.Argument(0, kI32);
  const Variable variable = builder.Var(n);
  const auto is_known = [&] { return builder.Definition(variable.Get()).opcode != Opcode::kRead; };
  CHECK(variable.Get().id() == n.id());
  builder.If(n > 0, [&] { variable.Set(1); }, [&] { CHECK(!AsInteger(variable.Get())); });
  CHECK(!is_known());
  variable.Set(2);
  builder.Loop([&] {
    CHECK(!is_known());
    builder.BreakIf(n > 1);
    variable.Set(3);
    CHECK(AsInteger(variable.Get()) == 3);
  });
  CHECK(!is_known());
}

TEST_CASE("what has no effect is dropped, however it is nested") {
  Builder builder(Target{});
  const MemoryId memory = builder.Declare({.argument = 0});
  const MemoryId unread = builder.Local(kF32, 8);
  const Value n = builder.Argument(1, kI32);
  const Variable sum = builder.Var(builder.Constant(kF32, 0.0));
  builder.For(0, n, 1, [&](Value i) {
    builder.If(i > 2, [&] { sum.Set(sum.Get() + builder.Load(memory, i)); });
    builder.Store(unread, 0, sum.Get());
    builder.BreakIf(sum.Get() > 1.0);
  });
  builder.For(0, 1, 1, [&](Value i) { builder.Store(memory, i, builder.Constant(kF32, 1.5)); });
  builder.Store(memory, 1, sum.Get(), {.mask = n < n});
  CHECK(ToString(builder.Finish(2)) == "m0: f32 at argument 0\nm1: local f32[8]\nstore m0 0 1.5\n");
}

TEST_CASE("a loop that runs once stays if it is left early") {
  Builder builder(Target{});
  const MemoryId memory = builder.Declare({.argument = 0});
  builder.For(0, 1, 1, [&](Value i) {
    builder.BreakIf(builder.Load(memory, i) > 0.0);
    builder.Store(memory, i, builder.Constant(kF32, 1.0));
  });
  const Kernel kernel = builder.Finish(1);
  CHECK(Count(kernel, Opcode::kFor) == 1);
  CHECK(Count(kernel, Opcode::kBreakIf) == 1);
}

}  // namespace
}  // namespace kiln::ir
