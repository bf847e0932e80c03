#pragma once

#include <functional>
#include <string>

#include "kiln/codegen/product/score_mask.h"

namespace kiln {

// Runs of k that different tasks sum. They follow from the shapes alone, and are added up in order,
// so the bits do not depend on the threads.
struct DepthParts {
  // As many parts of at least `shortest` as make `enough` tasks, given `tasks` for each. None is
  // much longer than `longest`, if that is given.
  static DepthParts Of(PlanBuilder& plan, const Extent& depth, const Extent& tasks, int64_t enough,
                       int64_t shortest, std::optional<int64_t> longest = std::nullopt);
  Span Range(KernelBuilder& b, ir::Value part, const Extent& depth) const;

  Extent count = 1;
  Extent length;  // With more than one part, a multiple of 128.
};

// Visits `span` in blocks. An empty span has one empty block, so that sums of nothing are written.
void ForBlocks(KernelBuilder& b, Span span, const Extent& length,
               const std::function<void(Span)>& body);

// Takes a kernel's sums through the epilogue, with lanes along the result's last axis.
class ResultWriter {
 public:
  using Sums = std::function<ir::Value(ir::Value row, ir::Value chunk)>;

  ResultWriter(Launcher& launcher, const Epilogue& epilogue, const Extent& batch,
               const Extent& rows, const SlotExtent& columns, int lanes, const Extent& parts = 1);

  // The scope has the batch bound. Both spans may run past the end. If there are several parts, the
  // sums are only set aside.
  void Write(const Scope& scope, Span rows, Span chunks, const Sums& sums,
             ir::Value part = {}) const;
  // Asks for the lines that writing a tile will touch, so that they arrive while it is summed.
  void Prefetch(const Scope& scope, ir::Value row, int rows, ir::Value chunk, int chunks) const;
  // Adds the kernel, and then the one that adds up the parts. `depth` is the multiplications for
  // each result.
  void Launch(KernelBuilder& kernel, const std::string& schedule, const Extent& tasks,
              const Extent& depth, const Extent& runs = 1) const;

 private:
  void WriteThrough(std::span<const Stage> maps, const Scope& scope, Span rows, Span chunks,
                    const Sums& sums) const;
  void AddUpParts(const Extent& runs) const;
  Extent Work(const Extent& each) const;

  Terms& terms_;
  PlanBuilder& plan_;
  Epilogue epilogue_;
  Extent batch_;
  Extent rows_;
  Extent columns_;
  int lanes_;
  Extent parts_;
  Stage set_aside_;
  std::vector<Store> far_accesses_;  // The epilogue's, to buffers too large to be in the cache.
};

}  // namespace kiln
