#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "kiln/base/dtype.h"
#include "kiln/graph/ops.h"

// An event kernel after expansion: a graph of real scalars, in which equal nodes are one node.
// Vectors and matrices too large to unroll remain as arrays, which become loops.
namespace kiln::event {

using NodeId = int32_t;

// When a node is computed.
enum class Stage : uint8_t {
  kInvariant,  // Before the events.
  kEvent,
  kTotal,  // After the events, from their sums.
};

enum class NodeOp : uint8_t {
  kConstant,   // `index` holds the bits of an f64.
  kParameter,  // `index`.
  kInput,      // Element (`row`, `col`) of input `index`; the real part if that is complex.
  kNeg,
  kAdd,
  kUnfusedAdd,  // Its operands are rounded, so equal and opposite ones give 0.
  kLooseAdd,    // An addition that may be regrouped with the one that reads it.
  kMul,
  kRoundedMul,  // Never fused into an addition.
  kMulAdd,
  kInverseOfNorm,  // 1 / x within an eps, for an x that is positive, finite and normal.
  kUnitScale,      // The power of two that brings the larger of two magnitudes into [2, 4).
  kAnd,
  kOr,
  kNot,
  kSelect,
  kConvert,
  kFunction,         // The elementwise Op in `index`.
  kComplexFunction,  // Likewise, of a real and an imaginary part. Gives the real part.
  kImaginaryPart,    // Of a kInput, kComplexFunction or kElement.
  kSubgroup,         // The SubgroupReduceOp in `index`, over `row` events.
  kElement,          // The real part of element (`row`, `col`) of an array.
  kTotal,            // What its operand, a kAccumulate, has come to after the last event.

  // Complex arrays of `row` by `col` elements.
  kPack,        // Operands: each element's real and imaginary part.
  kInputArray,  // Input `index`.
  kTranspose,
  kArraySum,
  kProduct,
  kConjugateTranspose,
  kFactor,             // See array_loops.h.
  kSubstitute,         // Factors of A, b: x with A x = b.
  kSubstituteAdjoint,  // Factors of A, b: x with conj(A)' x = b.

  // Effects.
  kAccumulate,  // Adds an f64 to a sum over events.
  kFaultIf,     // `index` numbers the message.
  kStore,       // Element `row` of output `index`, from one part or two.
  kStoreArray,  // All of output `index`.
};

struct Node {
  NodeOp op = NodeOp::kConstant;
  DType dtype = kF64;
  std::vector<NodeId> operands;
  uint64_t index = 0;
  uint32_t row = 0;
  uint32_t col = 0;
  Stage stage = Stage::kInvariant;  // Inferred.

  bool IsGiven() const { return op == NodeOp::kConstant || op == NodeOp::kParameter; }
  bool IsArray() const { return op >= NodeOp::kPack && op < NodeOp::kAccumulate; }
  bool IsEffect() const { return op >= NodeOp::kAccumulate; }
  bool IsAdd() const { return op >= NodeOp::kAdd && op <= NodeOp::kLooseAdd; }
  int64_t size() const { return int64_t{row} * col; }
  double constant() const;
  auto operator<=>(const Node&) const = default;
};

class Expr;

// Operands always have lower numbers than the nodes that read them.
class ExprGraph {
 public:
  explicit ExprGraph(std::vector<DType> input_types) : input_types_(std::move(input_types)) {}
  ExprGraph(const ExprGraph&) = delete;
  ExprGraph& operator=(const ExprGraph&) = delete;

  DType InputType(size_t slot) const { return input_types_[slot]; }
  Expr Add(Node node);
  Expr Constant(DType dtype, double value);

  const Node& operator[](NodeId id) const { return *nodes_[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }

 private:
  std::vector<DType> input_types_;
  std::map<Node, NodeId> ids_;
  std::vector<const Node*> nodes_;
};

// A node of a graph under construction. A default one is absent.
class Expr {
 public:
  Expr() = default;
  Expr(ExprGraph* graph, NodeId id) : graph_(graph), id_(id) {}

  explicit operator bool() const { return graph_ != nullptr; }
  ExprGraph& graph() const { return *graph_; }
  NodeId id() const { return id_; }
  const Node* operator->() const { return &(*graph_)[id_]; }
  Expr operand(size_t position) const { return {graph_, (*this)->operands[position]}; }

  bool IsConstant(double value) const;
  Expr Constant(double value) const { return graph_->Constant((*this)->dtype, value); }

 private:
  ExprGraph* graph_ = nullptr;
  NodeId id_ = -1;
};

// A node of the first operand's dtype.
Expr Apply(NodeOp op, std::initializer_list<Expr> operands, uint64_t index = 0);

// IEEE arithmetic. These simplify only where no bit of the result changes.
Expr operator-(Expr a);
Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr RoundedMul(Expr a, Expr b);
Expr UnfusedAdd(Expr a, Expr b);
Expr Function(Op op, Expr a);
Expr Function(Op op, Expr a, Expr b);
Expr Compare(Op op, Expr a, Expr b);
Expr Truth(Expr a);  // a != 0.
Expr Select(Expr condition, Expr then, Expr otherwise);
Expr Convert(Expr a, DType dtype);

// For finite values whose zeros may have either sign: these drop terms that are known to be zero.
Expr LooseAdd(Expr a, Expr b);
Expr LooseMul(Expr a, Expr b);

}  // namespace kiln::event
