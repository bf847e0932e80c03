#pragma once

#include <optional>
#include <vector>

#include "kiln/codegen/choose/models.h"

namespace kiln {

// All the ways to run one fused kernel, with their estimates.
class Space {
 public:
  Space(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel, bool may_split);

  void Bind(const Sizes& sizes);
  // The cheapest first, and never none. A guard promises that no symbolic length passes `longest`.
  std::vector<Candidate> Candidates(std::optional<int64_t> longest = std::nullopt) const;
  Candidate Estimate(const KernelSchedule& schedule) const;
  // Grows as more of the kernel's accesses become aligned vectors.
  int Alignment() const;

 private:
  struct View {
    KernelSchedule schedule;
    Workload load;
  };

  void AddViews(Terms& terms, PlanBuilder& plan, const FusedKernel& maps);
  template <typename Machine>
  void CountLaunches(const Machine& machine, Candidate& candidate) const;

  Target target_;
  bool is_of_maps_;
  bool may_split_;
  std::vector<View> views_;
  std::optional<PermutationLoad> permutation_;
  std::vector<Space> halves_;
};

// The longest symbolic length that a schedule is right for.
std::optional<int64_t> LongestFor(const KernelSchedule& schedule);

}  // namespace kiln
