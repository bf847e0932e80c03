#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "kiln/codegen/product/cuda/copy_engine.h"
#include "kiln/codegen/product/cuda/results.h"

namespace kiln::cuda {

// The 16-bit matrices that an epilogue loads and stores, if a FragmentWriter can run it.
struct EpilogueMatrices {
  static std::optional<EpilogueMatrices> Of(Terms& terms, PlanBuilder& plan, const Result& result);

  std::vector<Factor> loads;
  std::vector<Factor> stores;  // In the order of NeededStores, and each as the load of its place.
  std::vector<Stage> folds;
  int cost = 0;  // Of an element, as Terms::Cost counts.
};

// Runs an epilogue on wgmma's sums in the registers where they lie. Only 16-bit matrices pass
// through shared memory, in slabs of one strip by one panel, and the copy engine stores them while
// the warp goes on. Warps never wait for each other.
class FragmentWriter {
 public:
  static constexpr int kSlabBytes = kStripRows * kPanelBytes;

  // A warp has `strips` by `columns` of the result, and `slabs` slabs: one for each matrix that is
  // loaded, and at least one more.
  struct Layout {
    int strips = 0;
    int columns = 0;
    int slabs = 0;
  };
  FragmentWriter(KernelBuilder& b, Terms& terms, const Result& result, EpilogueMatrices matrices,
                 const Layout& layout, bool has_grouped_rows);

  // A warp's tile, and where its slabs start.
  struct Place {
    Corner corner;
    SharedBytes shared;
    Value staging;
  };
  // Whether threads touch global memory, and not only the copy engine.
  bool has_own_accesses() const { return !loads_.empty() || !summed_.empty() || !uses_engine(); }
  // Call before the sums, so that the first loads arrive meanwhile.
  void Prepare(const Place& place) const { Fetch(place, slabs_[0]); }
  // A partner's sums follow the result's own in each strip.
  void Write(const Place& place, const Sums& sums) const;
  // Call before the warp ends.
  void Finish() const { AwaitStores(0); }

 private:
  // A part of a warp's tile.
  struct Slab {
    int strip;
    int first;
    int columns;
  };

  bool uses_engine() const {
    return std::ranges::any_of(copiers_, &std::optional<TileCopier>::has_value);
  }
  static Corner CornerOf(const Place& place, const Slab& slab);
  static Tile Buffer(const Place& place, const Slab& slab, const Factor& matrix, int number);
  void Fetch(const Place& place, const Slab& slab) const;
  // By store, the lanes of each two fragments. It also fetches the next slab.
  std::vector<std::vector<Value>> Evaluate(const Place& place, size_t number,
                                           const Sums& sums) const;
  void Send(const Place& place, const Slab& slab, size_t store, const Tile& buffer) const;
  void StoreByThreads(const Corner& corner, const Slab& slab, const Factor& matrix,
                      const Tile& buffer) const;
  void AwaitStores(int pending) const;

  KernelBuilder& b_;
  Terms& terms_;
  const Result& result_;
  const EpilogueMatrices matrices_;
  const Layout layout_;
  std::vector<Slab> slabs_;
  std::vector<std::optional<TileCopier>> copiers_;  // By store.
  // With two lanes along the columns.
  std::vector<TermId> loads_;
  std::vector<TermId> values_;  // By store.
  std::vector<TermId> summed_;  // By fold.
};

}  // namespace kiln::cuda
