#include "kiln/codegen/event/array_loops.h"

#include <algorithm>
#include <cfloat>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/real.h"

namespace kiln::event {
namespace {

using ir::ComplexValue;
using ir::Value;

ComplexValue Conj(const ComplexValue& z) { return {z.re, -z.im}; }
ComplexValue Neg(const ComplexValue& z) { return {-z.re, -z.im}; }
Value NormSqr(const ComplexValue& z) { return z.re * z.re + z.im * z.im; }

ComplexValue MulAdd(const ComplexValue& a, const ComplexValue& b, const ComplexValue& c) {
  return {ir::MulAdd(a.re, b.re, ir::MulAdd(-a.im, b.im, c.re)),
          ir::MulAdd(a.re, b.im, ir::MulAdd(a.im, b.re, c.im))};
}

// Unfused, so that equal operands give exactly 1.
ComplexValue Divide(const ComplexValue& a, const ComplexValue& b) {
  const Value norm = NormSqr(b);
  return {(a.re * b.re + a.im * b.im) / norm, (a.im * b.re - a.re * b.im) / norm};
}

// `initial` plus the products that `factors` gives for each k in [begin, end).
ComplexValue SumOfProducts(
    const ComplexValue& initial, ir::Operand begin, ir::Operand end,
    const std::function<std::pair<ComplexValue, ComplexValue>(Value k)>& factors) {
  ir::Builder& builder = initial.re.builder();
  const ir::Variable re = builder.Var(initial.re);
  const ir::Variable im = builder.Var(initial.im);
  builder.For(begin, end, 1, [&](Value k) {
    const auto [a, b] = factors(k);
    const ComplexValue sum = MulAdd(a, b, {re.Get(), im.Get()});
    re.Set(sum.re);
    im.Set(sum.im);
  });
  return {re.Get(), im.Get()};
}

void Copy(const Array& from, const Array& to) {
  to.Fill([&](Value row, Value col) { return from.Load(row, col); });
}

void Multiply(const Array& a, const Array& b, const Array& result) {
  const Value identity = result.Constant(-0.0);
  result.Fill([&](Value row, Value col) {
    return SumOfProducts({identity, identity}, 0, a.cols(),
                         [&](Value k) { return std::pair{a.Load(row, k), b.Load(k, col)}; });
  });
}

// Swaps row `step` with each event's `pivot` row, from column `first` on.
void SwapRows(const Array& array, int rows, Value step, Value pivot, ir::Operand first) {
  ir::Builder& builder = array.builder();
  const auto swap_with = [&](Value row, Value chosen) {
    const auto pick = [&](const ComplexValue& a, const ComplexValue& b) {
      return ComplexValue{ir::Select(chosen, a.re, b.re), ir::Select(chosen, a.im, b.im)};
    };
    builder.If(ir::AnyLane(chosen), [&] {
      builder.For(first, array.cols(), 1, [&](Value col) {
        const ComplexValue upper = array.Load(step, col);
        const ComplexValue lower = array.Load(row, col);
        array.Store(step, col, pick(lower, upper));
        array.Store(row, col, pick(upper, lower));
      });
    });
  };
  if (pivot.lanes() == 1) {
    const Value row = ir::Convert(pivot, kI32);
    return swap_with(row, ir::Ne(row, step));
  }
  builder.For(step + 1, rows, 1,
              [&](Value row) { swap_with(row, ir::Eq(pivot, ir::Convert(row, pivot.dtype()))); });
}

void Factor(const Array& matrix, const Array& lu) {
  ir::Builder& builder = lu.builder();
  const int n = matrix.rows();
  matrix.ForEach([&](Value row, Value col) { lu.Store(row, col, matrix.Load(row, col)); });
  const Value zero = lu.Constant(0);
  const auto as_float = [&](Value row) {
    return ir::Splat(ir::Convert(row, zero.dtype()), zero.lanes());
  };
  const ir::Variable singular = builder.Var(zero);
  builder.For(0, n, 1, [&](Value step) {
    const ir::Variable best = builder.Var(NormSqr(lu.Load(step, step)));
    const ir::Variable pivot_row = builder.Var(as_float(step));
    builder.For(step + 1, n, 1, [&](Value row) {
      const Value norm = NormSqr(lu.Load(row, step));
      const Value better = norm > best.Get();
      best.Set(ir::Select(better, norm, best.Get()));
      pivot_row.Set(ir::Select(better, as_float(row), pivot_row.Get()));
    });
    const Value is_lost =
        (best.Get() < ir::Like(zero, FLT_MIN, DBL_MIN)) | ir::IsInfinite(best.Get());
    singular.Set(ir::Select(is_lost, lu.Constant(1), singular.Get()));
    lu.Store(n, step, {pivot_row.Get(), zero});
    SwapRows(lu, n, step, pivot_row.Get(), step);

    const ComplexValue pivot = lu.Load(step, step);
    builder.For(step + 1, n, 1, [&](Value row) {
      const ComplexValue multiplier = Divide(lu.Load(row, step), pivot);
      lu.Store(row, step, multiplier);
      builder.For(step + 1, n, 1, [&](Value col) {
        lu.Store(row, col, MulAdd(Neg(multiplier), lu.Load(step, col), lu.Load(row, col)));
      });
    });
  });
  lu.StoreReal(2 * n * n + 1, singular.Get());
}

void Substitute(const Array& lu, const Array& rhs, const Array& x) {
  ir::Builder& builder = x.builder();
  const int n = x.rows();
  Copy(rhs, x);
  builder.For(0, n, 1, [&](Value step) {
    SwapRows(x, n, step, lu.Load(n, step).re, 0);
    const ComplexValue negated = Neg(x.Load(step));
    builder.For(step + 1, n, 1, [&](Value row) {
      x.Store(row, 0, MulAdd(lu.Load(row, step), negated, x.Load(row)));
    });
  });
  builder.For(0, n, 1, [&](Value countdown) {
    const Value row = n - 1 - countdown;
    const ComplexValue rest = SumOfProducts(x.Load(row), row + 1, n, [&](Value col) {
      return std::pair{Neg(lu.Load(row, col)), x.Load(col)};
    });
    x.Store(row, 0, Divide(rest, lu.Load(row, row)));
  });
}

void SubstituteAdjoint(const Array& lu, const Array& rhs, const Array& x) {
  ir::Builder& builder = x.builder();
  const int n = x.rows();
  const auto minus_column = [&](const ComplexValue& from, Value col, ir::Operand begin,
                                ir::Operand end) {
    return SumOfProducts(from, begin, end, [&](Value row) {
      return std::pair{Neg(Conj(lu.Load(row, col))), x.Load(row)};
    });
  };
  builder.For(0, n, 1, [&](Value col) {
    x.Store(col, 0, Divide(minus_column(rhs.Load(col), col, 0, col), Conj(lu.Load(col, col))));
  });
  builder.For(0, n, 1, [&](Value countdown) {
    const Value step = n - 1 - countdown;
    x.Store(step, 0, minus_column(x.Load(step), step, step + 1, n));
    SwapRows(x, n, step, lu.Load(n, step).re, 0);
  });
}

}  // namespace

ArrayLayout LayOutArrays(const ExprGraph& graph, std::span<const NodeId> nodes,
                         std::span<const NodeId> kept) {
  std::map<NodeId, NodeId> last_uses;
  std::vector<std::pair<NodeId, NodeId>> births;  // When, and of which array.
  for (const NodeId id : nodes) {
    const Node& node = graph[id];
    NodeId birth = id;
    for (const NodeId operand : node.operands) {
      if (graph[operand].IsArray()) last_uses[operand] = id;
      // A pack is filled as its elements appear.
      if (node.op == NodeOp::kPack && graph[operand].stage == node.stage) {
        birth = std::min(birth, operand);
      }
    }
    if (node.IsArray()) births.emplace_back(birth, id);
  }
  for (const NodeId id : kept) last_uses[id] = graph.size();
  std::ranges::sort(births);

  ArrayLayout layout;
  std::map<int64_t, std::multimap<NodeId, int64_t>> blocks;  // By size: last use, offset.
  for (const auto& [birth, id] : births) {
    const int64_t size = 2 * graph[id].size();
    std::multimap<NodeId, int64_t>& candidates = blocks[size];
    if (!candidates.empty() && candidates.begin()->first < birth) {
      layout.offsets[id] = candidates.begin()->second;
      candidates.erase(candidates.begin());
    } else {
      layout.offsets[id] = layout.size;
      layout.size += size;
    }
    candidates.emplace(last_uses.at(id), layout.offsets[id]);
  }
  return layout;
}

Array::Array(const Workspace& workspace, int64_t offset, const Node& node, int lanes)
    : workspace_(workspace), rows_(node.row), cols_(node.col), type_{node.dtype, lanes} {
  workspace_.base = workspace.base + offset * workspace.stride;
}

Value Array::Constant(double value) const { return builder().Constant(type_, value); }

Value Array::Index(ir::Operand index) const {
  return index.value ? index.value : builder().Constant(kI32, index.number);
}

Value Array::Offset(Value position) const {
  return workspace_.base + ir::Convert(position, kI64) * workspace_.stride;
}

ComplexValue Array::Load(ir::Operand row, ir::Operand col) const {
  const Value offset = Offset((Index(row) * cols_ + col) * 2);
  const auto load = [&](Value at) {
    return ir::Splat(builder().Load(workspace_.memory, at, workspace_.lanes), type_.lanes);
  };
  return {load(offset), load(offset + workspace_.stride)};
}

void Array::Store(ir::Operand row, ir::Operand col, const ComplexValue& value) const {
  const Value offset = Offset((Index(row) * cols_ + col) * 2);
  builder().Store(workspace_.memory, offset, value.re);
  builder().Store(workspace_.memory, offset + workspace_.stride, value.im);
}

void Array::StoreReal(ir::Operand position, Value value) const {
  builder().Store(workspace_.memory, Offset(Index(position)), value);
}

void Array::ForEach(const std::function<void(Value, Value)>& body) const {
  builder().For(0, rows_, 1,
                [&](Value row) { builder().For(0, cols_, 1, [&](Value col) { body(row, col); }); });
}

void Array::Fill(const std::function<ComplexValue(Value, Value)>& element) const {
  ForEach([&](Value row, Value col) { Store(row, col, element(row, col)); });
}

void EmitArrayLoops(NodeOp op, std::span<const Array> operands, const Array& result) {
  const Array& first = operands.front();
  const Array& second = operands.back();
  switch (op) {
    case NodeOp::kTranspose:
      return result.Fill([&](Value row, Value col) { return first.Load(col, row); });
    case NodeOp::kConjugateTranspose:
      return result.Fill([&](Value row, Value col) { return Conj(first.Load(col, row)); });
    case NodeOp::kArraySum:
      return result.Fill([&](Value row, Value col) {
        const ComplexValue a = first.Load(row, col);
        const ComplexValue b = second.Load(row, col);
        return ComplexValue{a.re + b.re, a.im + b.im};
      });
    case NodeOp::kProduct:
      return Multiply(first, second, result);
    case NodeOp::kFactor:
      return Factor(first, result);
    case NodeOp::kSubstitute:
      return Substitute(first, second, result);
    case NodeOp::kSubstituteAdjoint:
      return SubstituteAdjoint(first, second, result);
    default:
      Bug("not an operation on arrays");
  }
}

}  // namespace kiln::event
