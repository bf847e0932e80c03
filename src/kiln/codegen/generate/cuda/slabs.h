#pragma once

#include <map>
#include <optional>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/plan_builder.h"

// Short or odd rows make poor requests to memory. But a few of them together often fill one
// contiguous stretch of a tensor, a slab, which a block can move as whole vectors and then use in
// shared memory in any order.
namespace kiln {

inline constexpr int kSlabSlot = 5;

struct Slabs {
  struct Tensor {
    int64_t elements = 0;  // In one slab.
    bool is_written = false;
    int bytes = 0;  // Of an element.
  };

  int64_t rows = 1;  // In one slab.
  std::map<BufferId, Tensor> tensors;
};
std::optional<Slabs> FindSlabs(Terms& terms, const PlanBuilder& plan, const FusedKernel& kernel);

// Moves `count` slabs at a time. Such a group's number is in kSlabSlot.
class SlabCopier {
 public:
  // Makes the kernel use the copies. Its row slot then counts within a group.
  SlabCopier(Terms& terms, PlanBuilder& plan, FusedKernel& kernel, int count, int threads);

  int64_t rows() const { return rows_; }  // In a group.
  const Extent& groups() const { return groups_; }

  // Each has the barrier that the sweeps between them need.
  void CopyIn(KernelBuilder& b, ir::Value group) const;
  void CopyOut(KernelBuilder& b, ir::Value group) const;

 private:
  struct Copy {
    BufferId tensor;
    BufferId shared;
    int64_t elements;  // In a group.
    bool is_written;
  };

  void Move(KernelBuilder& b, ir::Value group, bool is_out) const;

  int threads_;
  int64_t rows_;
  Extent groups_;
  Extent slabs_;
  int count_;
  std::vector<Copy> copies_;
};

}  // namespace kiln
