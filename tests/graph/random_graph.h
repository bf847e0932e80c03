#pragma once

#include <cmath>
#include <random>
#include <type_traits>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/expression.h"

namespace kiln::test {

// Makes valid graphs with no knowledge of the ops: it draws nodes from the op table, and keeps
// those that the assembler accepts.
class RandomGraphs {
 public:
  explicit RandomGraphs(uint64_t seed) : engine_(seed) {}

  size_t Below(size_t limit) { return engine_() % limit; }

  Graph Next(size_t node_count = 12) {
    GraphAssembler graph;
    const Extent n = graph.symbols().Declare("n");
    const Extent m = graph.symbols().Declare("m");
    extents_ = {n, m, 1, 1, 2, 3, 3};
    const DType dtype = Pick<DType>({kF32, kF32, kF64, kBF16, kF8E4M3FN, kI32, kU8, kC64});
    for (const TensorType& type : std::vector<TensorType>{{dtype, {n, 3}},
                                                          {dtype, {n, 3}},
                                                          {dtype, {m, 1, 3}},
                                                          {dtype, {3, 3}},
                                                          {kU8, {3}},
                                                          {kI64, {n, 3}},
                                                          {kI32, {3}}}) {
      graph.AddInput({.type = type});
    }
    const size_t first = graph.size();
    while (graph.size() < first + node_count) TryOp(graph, static_cast<Op>(Below(kOpCount)));
    std::vector<ValueId> outputs;
    for (ValueId value = first; value < graph.size(); ++value) {
      if (value + 1 == graph.size() || (!graph.InBody(value) && Below(3) == 0))
        outputs.push_back(value);
    }
    return std::move(graph).Finish(outputs);
  }

  // Draws one attribute of `op` afresh.
  void Redraw(Op op, Attribute attribute, AttributeSpec& spec) {
    op_ = op;
    ForEachField(spec, [&](Attribute name, auto& field) {
      if (name == attribute) Draw(field.emplace());
    });
  }

 private:
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Below(choices.size())];
  }

  ValueId PickValue(const GraphAssembler& graph) {
    const ValueId value = Below(graph.size());
    return graph.InBody(value) ? 0 : value;
  }

  void TryOp(GraphAssembler& graph, Op op) {
    if (op == Op::kScanPlaceholder || op == Op::kScan) return AddScan(graph);
    if (op == Op::kRandomBits) {
      ops::RandomBits({ops::Value(graph, 6)}, {Pick(extents_), 3});
      return;
    }
    if (op == Op::kGroupedMatMul) {
      const ops::Value x = Cast(ops::Value(graph, 5), kF32);
      const ops::Value other = Below(2) == 0 ? Transpose(x) : Full(x, 1.0, {3, 3, 2});
      GroupedMatMul(x, other, ops::Value(graph, 6));
      return;
    }
    if (op == Op::kScaledMatMul) {
      const ops::Value wide = Cast(ops::Value(graph, 5), kF32);
      const ops::Value x = Cast(wide, kF8E4M3FN);
      ScaledMatMul(x, Transpose(x), Full(wide, 2.0, {extents_[0], 1}), Full(wide, 3.0, {1, 1}));
      return;
    }
    const PrimitiveOpDescriptor& row = Describe(op);
    for (int attempt = 0; attempt < 12; ++attempt) {
      std::vector<ValueId> operands(row.min_inputs +
                                    (row.max_inputs > row.min_inputs ? Below(2) : 0));
      for (ValueId& operand : operands) operand = PickValue(graph);
      AttributeSpec spec;
      ForEachField(spec, [&](Attribute name, auto&) {
        if (row.required.Contains(name) || (row.Has(name) && Below(2) == 0)) Redraw(op, name, spec);
      });
      try {
        graph.AddNode(op, operands, spec);
        return;
      } catch (const Error&) {
        continue;
      }
    }
  }

  void AddScan(GraphAssembler& graph) {
    const ops::Value xs(graph, Below(2));
    if (Below(2) == 0) return AddScanOfMany(xs);
    Scan(Full(xs, 1.0, {3}), {xs}, extents_[0], [&](ops::Value carry, const auto& rows) {
      const ops::Value next = carry * rows[0] + carry;
      return ops::ScanStep{next, Below(2) == 0 ? next : -rows[0]};
    });
  }

  void AddScanOfMany(ops::Value xs) {
    const ops::Value init = Full(xs, 1.0, {extents_[0]});
    const auto step = [](const auto& carries, const auto& rows) {
      return ops::ScanManyStep{{carries[1], carries[0] * rows[0]}, {rows[0], -carries[0]}};
    };
    ops::ScanMany({init, init}, {xs}, Pick<Extent>({2, 3}), step,
                  {.axis = 1, .reverse = Below(2) == 0});
  }

  void Draw(bool& flag) { flag = Below(2) == 0; }
  void Draw(int64_t& integer) { integer = Pick<int64_t>({-2, -1, 0, 0, 1, 1, 2}); }
  void Draw(Number& number) { number = Pick<double>({0.0, -0.0, 1, 2, -3, 0.5, -HUGE_VAL}); }
  void Draw(Extent& extent) { extent = Below(8) == 0 ? 0 : Pick(extents_); }
  void Draw(std::pair<Extent, Extent>& pad) { pad = {Pick<Extent>({0, 1}), Pick(extents_)}; }
  void Draw(OpKind& kind) {
    kind = AnyKindOf(op_);
    std::visit([&](auto& word) { Draw(word); }, kind);
  }

  template <typename Enum>
    requires std::is_enum_v<Enum>
  void Draw(Enum& word) {
    word = static_cast<Enum>(Below(WordsFor(word).size()));
  }

  template <typename T>
  void Draw(std::vector<T>& list) {
    list.resize(Pick<size_t>({0, 1, 2, 2, 2, 3}));
    for (T& entry : list) Draw(entry);
  }

  std::mt19937_64 engine_;
  Shape extents_;
  Op op_{};
};

}  // namespace kiln::test
