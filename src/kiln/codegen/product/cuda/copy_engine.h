#pragma once

#include <functional>
#include <string_view>

#include "kiln/codegen/product/cuda/staged_copy.h"

// Hopper's pipeline: one thread has the copy engine fill tiles, while warp groups multiply them.
namespace kiln::cuda {

// Stages of shared memory that are filled and read in turn. Each has a barrier that says it is
// full, and one that says that all its readers, in every block of the cluster, are done.
class Ring {
 public:
  static constexpr int kBarrierBytes = 16;  // For each stage.

  struct Layout {
    int start = 0;
    int stage_bytes = 0;
    int stages = 0;
    int barriers = 0;  // Where they start.
  };
  // Every thread of the block makes each ring, before Roles::Run. The `copying_threads` fill a part
  // of each stage themselves.
  Ring(ir::Builder& b, const SharedBytes& shared, const Layout& layout, int reading_warps,
       int cluster = 1, int copying_threads = 0);

  struct Claim {
    Value start;
    Value barrier;  // For the copies to report to.
  };
  // The writer waits for the next stage, and says how many bytes will arrive in it.
  Claim ClaimNext(int bytes) const;
  // The same in two steps, for several writers of which one says so.
  Claim ClaimNext() const;
  void Expect(const Claim& claim, int bytes) const;
  // Each copying thread reports, once the asynchronous copies that it has started are done.
  void ArriveAfterCopies(const Claim& claim) const;

  // A reader waits for the next stage, and gets where it starts.
  Value AwaitNext() const;
  // Passes over stages that other readers take.
  void Skip(Value stages) const;
  // Gives up the stage awaited last, or one that many before it.
  void Release(int before = 0, Value condition = {}) const;
  // The same for a reader that is one thread, and counts as a warp.
  void ReleaseAlone() const;

 private:
  Value Barrier(Value turn, bool is_full) const;
  Value Await(bool is_full) const;
  void Arrive(int before, Value condition, Value rank) const;

  ir::Builder& b_;
  SharedBytes shared_;
  Layout layout_;
  int cluster_;
  ir::Variable turn_;
};

// Lays rings out from the start of shared memory, and their barriers back from `size`.
class RingPlacer {
 public:
  RingPlacer(ir::Builder& b, const SharedBytes& shared, int size, int reading_warps)
      : b_(b), shared_(shared), barriers_(size), reading_warps_(reading_warps) {}

  Ring Add(int stage_bytes, int stages);
  int end() const { return end_; }  // Of the stages.

 private:
  ir::Builder& b_;
  SharedBytes shared_;
  int end_ = 0;
  int barriers_;
  int reading_warps_;
};

// Copies tiles of a factor for which AsStrided holds. Each of `sharers` blocks of a cluster copies
// its part of a tile to all of them.
class TileCopier {
 public:
  TileCopier(KernelBuilder& b, Terms& terms, const Factor& factor, const TileShape& shape,
             int sharers = 1);

  const TileShape& shape() const { return shape_; }
  int bytes() const { return sharers_ * box_rows_ * shape_.panels() * kPanelBytes; }
  // What Copy needs to know of a batch.
  Value MatrixOf(Value batch) const;
  // With a grouped depth, `matrix` is the group's first term, and those before it are 0.
  void Copy(const Tile& tile, Value matrix, Value outer, Value depth, Value barrier) const;
  // The other way, for one panel. What lies outside the factor is left out.
  void Store(const Tile& tile, Value matrix, Value row, Value column) const;

 private:
  KernelBuilder& b_;
  const Terms& terms_;
  TileShape shape_;
  int sharers_;
  int box_rows_;
  bool has_grouped_depth_;
  TermId matrix_ = 0;
  Value map_;
};

// Runs the body in one thread of a warp, always the same.
void InOneThread(ir::Builder& b, const std::function<void()>& body);

// Two warp groups take turns to start their products, so that one's other work runs beside the
// other's multiplications. With one group, it does nothing.
class Turns {
 public:
  Turns(ir::Builder& b, Value warp, int warps);

  void Await() const { Meet("bar.sync", 1); }
  void Pass() const { Meet("bar.arrive", -1); }

 private:
  void Meet(std::string_view instruction, int sign) const;

  ir::Builder& b_;
  Value group_;
};

// A block whose first warps read, and whose last ones each have a thread that writes.
struct Roles {
  int reading_warps = kGroupWarps;
  int writers = 1;  // Or two.
  int cluster = 1;
  bool has_writing_group = false;  // All the threads of a warp group run the one writer.
  int writer_registers = 40;       // The readers get the rest.

  ir::BlockShape Block() const;
  // `write` gets the writer's number, and `read` the warp's.
  void Run(ir::Builder& b, const std::function<void(int)>& write,
           const std::function<void(Value)>& read) const;
};

}  // namespace kiln::cuda
