// Elementwise ops and sources. What an op means for real numbers is in ir/math.h.

#include <algorithm>
#include <tuple>

#include "kiln/base/error.h"
#include "kiln/codegen/lower/lowering.h"

namespace kiln {
namespace {

TermId AsValue(Terms& terms, TermId term) {
  return terms[term].dtype == kBool ? terms.Cast(term, kU8) : term;
}

std::vector<TermId> ApplyComplex(Terms& terms, Op op, Operands x) {
  const auto on_part = [&](Op each, int part) {
    std::vector<TermId> operands;
    for (const Tensor& operand : x) operands.push_back(operand.parts[part]);
    return terms.Apply(each, std::move(operands));
  };
  switch (op) {
    case Op::kNeg:
    case Op::kAdd:
    case Op::kSub:
      return {on_part(op, 0), on_part(op, 1)};
    case Op::kEqual:
      return {AsValue(terms, terms.And(on_part(op, 0), on_part(op, 1)))};
    case Op::kNe:
      return {AsValue(terms, terms.Or(on_part(op, 0), on_part(op, 1)))};
    case Op::kAbs:
      return {terms.Apply(Op::kHypot, x[0].parts)};
    case Op::kReal:
      return {x[0].parts[0]};
    case Op::kImag:
      return {x[0].parts[1]};
    default:
      break;
  }
  Term term{TermKind::kComplex, terms[x[0].term()].dtype, op};
  for (const Tensor& operand : x) {
    term.operands.insert(term.operands.end(), operand.parts.begin(), operand.parts.end());
  }
  const TermId real = terms.Make(term);
  term.id = 1;
  return {real, terms.Make(term)};
}

std::vector<TermId> Cast(Lowering& lowering, const Tensor& x, DType dtype) {
  std::vector<TermId> parts = lowering.Fill({dtype}, int64_t{0}).parts;
  for (size_t part = 0; part < x.parts.size(); ++part) {
    parts[part] = lowering.Round(x.parts[part], ComponentType(dtype));
  }
  return parts;
}

TermId ApplyReal(Lowering& lowering, const Node& node, Operands x) {
  Terms& terms = lowering.terms;
  const Attributes& attributes = node.attributes;
  TermId a = x[0].term();
  const DType dtype = terms[a].dtype;
  const auto bound = [&](const Number& value) {
    return lowering.Fill({node.type.dtype}, value).term();
  };
  switch (node.op) {
    case Op::kSqr:
      return terms.Apply(Op::kMul, {a, a});
    case Op::kAddScalar:
      return terms.Apply(Op::kAdd, {a, terms.Constant(dtype, *attributes.value)});
    case Op::kMulScalar:
      return terms.Apply(Op::kMul, {a, terms.Constant(dtype, *attributes.value)});
    case Op::kPowI:
      return terms.Make({TermKind::kPowI, dtype, {}, attributes.exponent, {a}});
    case Op::kClamp:
      if (attributes.min) a = terms.Apply(Op::kMaximum, {a, bound(*attributes.min)});
      return attributes.max ? terms.Apply(Op::kMinimum, {a, bound(*attributes.max)}) : a;
    default:
      break;
  }
  std::vector<TermId> operands;
  for (const Tensor& operand : x) operands.push_back(operand.term());
  if (node.op == Op::kAdd || node.op == Op::kMul) {
    // The canonical order follows which inputs they read. This one gives a formula the same code
    // on each of many tensors.
    std::ranges::stable_sort(operands, {}, [&](TermId id) {
      return std::tuple(terms[id].kind, terms[id].op, terms.AxesOf(id), terms.Cost({&id, 1}));
    });
  }
  return AsValue(terms, terms.Apply(node.op, std::move(operands)));
}

}  // namespace

Tensor LowerElementwise(Lowering& lowering, const Node& node, Operands operands) {
  Terms& terms = lowering.terms;
  const Shape& shape = node.type.shape;
  std::vector<Tensor> x;
  for (const Tensor& operand : operands) x.push_back(lowering.Broadcast(operand, shape));
  switch (node.op) {
    case Op::kCast:
      return {shape, Cast(lowering, x[0], node.type.dtype)};
    case Op::kComplex:
      return {shape, {x[0].term(), x[1].term()}};
    case Op::kWhere:
      return lowering.Select(terms.Truth(x[0].term()), x[1], x[2]);
    case Op::kMaskedFill:
      return lowering.Select(terms.Truth(x[1].term()),
                             lowering.Fill(node.type, *node.attributes.value), x[0]);
    default:
      break;
  }
  if (x[0].parts.size() == 2) return {shape, ApplyComplex(terms, node.op, x)};
  const Tensor result{shape, {ApplyReal(lowering, node, x)}};
  const bool may_normalize =
      (node.op == Op::kDiv || node.op == Op::kMul) && IsFloat(node.type.dtype);
  return may_normalize ? RespellSoftmax(lowering, result) : result;
}

std::optional<Tensor> ContractProduct(Lowering& lowering, const Node& node, Operands operands,
                                      int product) {
  Terms& terms = lowering.terms;
  const Shape& shape = node.type.shape;
  const Term& term = terms[operands[product].term()];
  if (!IsFloat(node.type.dtype) || operands[product].shape != shape ||
      term.kind != TermKind::kApply || term.op != Op::kMul) {
    return std::nullopt;
  }
  const TermId addend = node.op == Op::kAddScalar
                            ? terms.Constant(term.dtype, *node.attributes.value)
                            : lowering.Broadcast(operands[1 - product], shape).term();
  std::vector<TermId> factors = {term.operands[0], term.operands[1], addend};
  if (node.op == Op::kSub) {
    TermId& subtracted = factors[product == 0 ? 2 : 0];
    subtracted = terms.Apply(Op::kNeg, {subtracted});
  }
  return Tensor{shape, {terms.Make({TermKind::kMulAdd, term.dtype, {}, 0, std::move(factors)})}};
}

Tensor LowerSource(Lowering& lowering, const Node& node, Operands operands) {
  Terms& terms = lowering.terms;
  const auto& [dtype, shape] = node.type;
  switch (node.op) {
    case Op::kConst:
      return lowering.Fill(node.type, *node.attributes.value);
    case Op::kRuntimeScalar:
      return {{},
              Cast(lowering, {{}, {terms.Scalar(node.attributes.slot, PartType(dtype))}}, dtype)};
    case Op::kIota:
      return {shape, {lowering.Round(terms.ValueOf(terms.Axis(0, shape[0])), dtype)}};
    case Op::kReducedCount: {
      Shape counted;
      for (const int axis : node.attributes.axes) counted.push_back(operands[0].shape[axis]);
      return {{}, {lowering.Count(ElementCount(counted), dtype)}};
    }
    case Op::kRandomBits: {
      Term word{TermKind::kRandom, dtype};
      for (const Tensor& x : operands) word.operands.push_back(lowering.Broadcast(x, shape).term());
      word.operands.push_back(terms.ValueOf(DenseOffset(terms, shape)));
      return {shape, {terms.Make(std::move(word))}};
    }
    default:
      Bug("not a source");
  }
}

}  // namespace kiln
