#pragma once

#include <map>
#include <set>
#include <vector>

#include "kiln/graph/assembler.h"
#include "kiln/graph/grad/adjoint.h"

namespace kiln::grad {

// By value: whether it varies smoothly with an input that the gradient is asked for.
using Activity = std::vector<bool>;

using SlotAdjoints = std::map<int64_t, Adjoint>;

inline bool HasAdjoint(DType dtype) { return !IsInteger(dtype); }
// Whether a node is active, given its operands.
bool IsActive(const Node& node, const Activity& activity);

// One reverse pass over the nodes from `first` on: a whole graph, or a copy of one scan's body.
class Sweep {
 public:
  Sweep(GraphAssembler& graph, Activity& activity, ValueId first)
      : graph_(graph), activity_(activity), first_(first) {}

  // Ignores a value that is not active. A masked adjoint has come through a side of a `where`.
  void Add(ValueId value, const Adjoint& adjoint, bool is_masked = false);
  // Gives the adjoints that arrive at values before `first`.
  std::map<ValueId, Adjoint> Run() &&;

 private:
  void Propagate(Value result, const Adjoint& adjoint);

  GraphAssembler& graph_;
  Activity& activity_;
  ValueId first_;
  std::map<ValueId, Adjoint> adjoints_;
  std::set<ValueId> unmasked_;
  std::map<ValueId, SlotAdjoints> slots_;  // By scan.
};

// What a scan adds to the adjoints of its inits, its xs and the values that its body reads from
// outside, given the adjoints of its slots.
std::vector<std::pair<ValueId, Value>> ScanAdjoints(Value scan, SlotAdjoints slots,
                                                    Activity& activity);

}  // namespace kiln::grad
