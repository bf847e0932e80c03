#pragma once

#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kiln/codegen/fusion/fused_kernel.h"
#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln {

// A schedule vectorizes an axis by replacing it with chunk * lanes + lane. The simplifier then
// shows which accesses are contiguous and aligned, and which conditions are the same in all lanes.
inline constexpr int kChunkSlot = 3;
inline constexpr int kLaneSlot = 4;

struct PendingStore {
  Store store;
  ir::Value value;
};

// An offset as start + stride * lane, if it is that simple.
struct LaneWalk {
  Index start;
  int64_t stride = 0;
};
std::optional<LaneWalk> WalkOfLanes(const Terms& terms, const Index& offset);

// Turns terms into instructions at one point of a loop nest, each at most once. A term that varies
// along the lane axis gives a vector, and any other a scalar.
class Scope {
 public:
  Scope(KernelBuilder& builder, const Terms& terms, int lanes);
  // A scope that sees this one's values and masks, and must not outlive it.
  Scope Nested() const;

  KernelBuilder& builder() const { return *builder_; }
  const Terms& terms() const { return *terms_; }
  int lanes() const { return lanes_; }

  // The constant is kept apart, so that unrolled accesses share one address.
  void Bind(int slot, ir::Value position, int64_t plus = 0);
  // Also makes the lanes usable. With a `length`, positions from there on touch no memory.
  void BindChunk(ir::Value chunk, int64_t plus = 0, const std::optional<Extent>& length = {});
  // Only positions in [begin, end) of the chunked axis touch memory. Either may be absent.
  void KeepWithin(ir::Value begin, ir::Value end, bool is_whole_chunks = false);
  void Restrict(ir::Value condition);  // A scalar, or absent.
  ir::Value Mask() const;              // Absent if every lane is in use.
  void Define(TermId term, ir::Value value) { values_[term] = value; }
  void DefineResult(BufferId buffer, ir::Value value) { results_[buffer] = value; }

  ir::Value operator()(TermId term);
  std::optional<ir::Value> Find(TermId term) const;  // If it has been evaluated or defined.
  // Evaluates now whatever can be, so that inner loops do not repeat it.
  void Hoist(std::span<const TermId> roots, bool with_loads = true);
  // Issues the loads that can be, so that they are in flight together.
  void Preload(std::span<const TermId> roots);

  ir::Value Load(BufferId buffer, const Index& offset, TermId guard = Terms::kTrue);
  // On the host, stores bypass the cache where `streams` gives a condition that holds.
  void Write(std::span<const PendingStore> stores,
             const std::function<ir::Value(BufferId)>& streams = nullptr);
  // The lines that an access would touch, `ahead` bytes further on.
  void Prefetch(BufferId buffer, const Index& offset, int ahead, ir::Hint hint = ir::Hint::kNone);

  // The narrowest dtype that is good for counting to `extent` on this target.
  DType CounterType(const Extent& extent) const;

 private:
  struct Position {
    ir::Value value;
    int64_t plus = 0;
  };

  struct Run {  // Adjacent vectors, loaded for accesses with a small stride.
    BufferId buffer;
    Index start;
    ir::Value mask;
    std::vector<ir::Value> vectors;
  };

  std::optional<ir::Value> FindResult(BufferId buffer) const;
  bool IsReady(TermId term, bool with_loads, std::unordered_map<TermId, bool>& known) const;
  ir::Value Evaluate(const Term& term);
  ir::Value Quotient(const Term& term);
  ir::Value Apply(const Term& term, std::span<const ir::Value> operands);
  ir::Value ComplexPart(const Term& term, std::span<const ir::ComplexValue> operands);
  ir::Value RandomWords(const Term& term);
  ir::Value Holds(const Index& index);
  // With a `span`, the index is known to be within it wherever it matters.
  DType TypeOf(const Index& index, const std::optional<Extent>& span = {}) const;
  ir::Value Sum(const Index& index, DType dtype);
  ir::Value Offset(BufferId buffer, const Index& index);
  ir::Value MaskFor(const Index& offset, TermId guard);
  ir::Access Contiguous(BufferId buffer, const Index& start, ir::Value mask) const;
  std::optional<ir::Value> LoadWalk(BufferId buffer, const LaneWalk& walk, ir::Value mask);
  ir::Value LoadStream(BufferId buffer, const LaneWalk& walk, ir::Value mask);
  ir::Value LoadSpan(BufferId buffer, const LaneWalk& walk, ir::Value mask);
  bool WriteInterleaved(std::span<const PendingStore> stores, ir::Value streams);
  void WriteOne(const PendingStore& pending, ir::Value streams);
  void WriteContiguous(BufferId buffer, const Index& start, ir::Value value, ir::Value mask,
                       ir::Value streams);

  KernelBuilder* builder_;
  const Terms* terms_;
  int lanes_;
  const Scope* parent_ = nullptr;
  AxisSet bound_ = 0;
  std::map<int, Position> positions_;
  ir::Value active_;
  ir::Value lane_mask_;
  std::unordered_map<TermId, ir::Value> values_;
  std::map<BufferId, ir::Value> results_;
  std::vector<Run> runs_;
  std::map<std::pair<Op, std::vector<TermId>>, ir::ComplexValue> complex_;
};

}  // namespace kiln
