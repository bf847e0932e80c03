// A scope's loads and stores: contiguous, reversed, interleaved or gathered, as the offset says.

#include <algorithm>
#include <numeric>

#include "kiln/base/rounding.h"
#include "kiln/codegen/generate/scope.h"

namespace kiln {
namespace {

using ir::Value;

// Up to this stride, whole vectors and shuffles beat a gather.
constexpr int64_t kLargestShuffledStride = 8;
// The host goes further for interleaved streams, which are usually all wanted.
constexpr int64_t kMostHostStreams = 16;

Value Reversed(Value value) {
  if (!value || value.lanes() == 1) return value;
  std::vector<int> lanes(value.lanes());
  std::iota(lanes.rbegin(), lanes.rend(), 0);
  return ir::Shuffle({&value, 1}, lanes);
}

// The mask for a vector of adjacent elements from `first` on, where a lane owns `stride` of them.
// With `skips_gaps` it touches only the first of each lane's.
Value Stretched(Value mask, int64_t first, int64_t stride, bool skips_gaps = false) {
  if (!mask || mask.lanes() == 1) return mask;
  std::vector<int> lanes(mask.lanes());
  for (int lane = 0; lane < mask.lanes(); ++lane) {
    const bool is_gap = skips_gaps && (first + lane) % stride != 0;
    lanes[lane] = is_gap ? mask.lanes() : (first + lane) / stride;
  }
  return ir::Shuffle(std::array{mask, mask.builder().Bits({kBool, mask.lanes()}, 0)}, lanes);
}

// Which of `stride` interleaved streams a walk reads, if its start's other parts are multiples.
int64_t StreamOf(const LaneWalk& walk) {
  return (walk.start.constant.constant() % walk.stride + walk.stride) % walk.stride;
}

}  // namespace

std::optional<LaneWalk> WalkOfLanes(const Terms& terms, const Index& offset) {
  LaneWalk walk{offset.constant};
  for (const Index::Addend& addend : offset.addends) {
    if ((terms.AxesOf(addend.atom) & AxisBit(kLaneSlot)) == 0) {
      walk.start.addends.push_back(addend);
    } else if (terms[addend.atom].kind == TermKind::kAxis && addend.weight.IsConstant()) {
      walk.stride = addend.weight.constant();
    } else {
      return std::nullopt;
    }
  }
  return walk;
}

// A scalar offset is widened before its constant is added, so that the constant can join the
// address. That is right only for a small constant: the rest of the offset must not wrap.
Value Scope::Offset(BufferId buffer, const Index& index) {
  const DType dtype = TypeOf(index, builder_->plan().SpanOf(buffer));
  if ((terms_->AxesOf(index) & AxisBit(kLaneSlot)) != 0) return Splat(Sum(index, dtype), lanes_);
  if (dtype == kI64) return Sum(index, dtype);
  Index varying = index;
  varying.constant = 0;
  Extent constant = index.constant;
  for (const auto& [atom, weight] : index.addends) {
    const Term& term = (*terms_)[atom];
    if (term.kind == TermKind::kAxis) varying.constant += weight * -positions_.at(term.id).plus;
  }
  constant = constant - varying.constant;
  if (!constant.IsConstant() || std::abs(constant.constant()) > INT32_MAX / 4)
    return Sum(index, dtype);
  return Convert(Sum(varying, dtype), kI64) + builder_->Int(constant);
}

Value Scope::MaskFor(const Index& offset, TermId guard) {
  const Value condition = guard == Terms::kTrue ? Value() : (*this)(guard);
  if ((terms_->AxesOf(offset) & AxisBit(kLaneSlot)) != 0) return Both(Mask(), condition);
  if (!condition || condition.lanes() == 1) return Both(active_, condition);
  return AnyLane(Both(Mask(), condition));
}

ir::Access Scope::Contiguous(BufferId buffer, const Index& start, Value mask) const {
  // Host loads need no alignment, and claiming it would make the runtime copy NumPy's arrays.
  if (!builder_->target().is_cuda()) return {.mask = mask};
  const int64_t elements = std::gcd(start.KnownFactor(), int64_t{lanes_});
  const int bytes = elements * SizeOf(builder_->plan().ElementType(buffer));
  return {.mask = mask, .alignment = std::min(bytes, 16)};
}

Value Scope::Load(BufferId buffer, const Index& offset, TermId guard) {
  const ir::MemoryId memory = builder_->Bind(buffer);
  const Value mask = MaskFor(offset, guard);
  const std::optional<LaneWalk> walk = WalkOfLanes(*terms_, offset);
  if (walk && walk->stride > 0) {
    if (const std::optional<Value> value = LoadWalk(buffer, *walk, mask)) return *value;
  } else if (walk && walk->stride < 0) {
    const LaneWalk forwards{walk->start + walk->stride * (lanes_ - 1), -walk->stride};
    if (const auto value = LoadWalk(buffer, forwards, Reversed(mask))) return Reversed(*value);
  }
  return builder_->Load(memory, Offset(buffer, offset), 1, {.mask = mask});
}

// Nothing if a gather is better.
std::optional<Value> Scope::LoadWalk(BufferId buffer, const LaneWalk& walk, Value mask) {
  const PlanBuilder& plan = builder_->plan();
  if (walk.stride == 1) {
    return builder_->Load(builder_->Bind(buffer), Offset(buffer, walk.start), lanes_,
                          Contiguous(buffer, walk.start, mask));
  }
  const bool is_cuda = plan.target().is_cuda();

  // The other streams' elements are read too, so they must exist.
  const bool has_streams = (walk.start - StreamOf(walk)).KnownFactor() % walk.stride == 0 &&
                           plan.IsDense(buffer) &&
                           plan.ElementsOf(buffer).KnownFactor() % walk.stride == 0;
  if (has_streams && walk.stride <= (is_cuda ? kLargestShuffledStride : kMostHostStreams)) {
    return LoadStream(buffer, walk, mask);
  }
  if (is_cuda || walk.stride > kLargestShuffledStride) return std::nullopt;
  return LoadSpan(buffer, walk, mask);
}

// Shares its vectors with the loads of the other streams.
Value Scope::LoadStream(BufferId buffer, const LaneWalk& walk, Value mask) {
  const int64_t stream = StreamOf(walk);
  const Index start = walk.start - stream;
  auto run = std::ranges::find_if(runs_, [&](const Run& known) {
    return known.buffer == buffer && known.start == start && known.mask.id() == mask.id() &&
           std::ssize(known.vectors) == walk.stride;
  });
  if (run == runs_.end()) {
    run = runs_.insert(run, {buffer, start, mask});
    for (int64_t i = 0; i < walk.stride; ++i) {
      const Index at = start + i * lanes_;
      run->vectors.push_back(
          builder_->Load(builder_->Bind(buffer), Offset(buffer, at), lanes_,
                         Contiguous(buffer, at, Stretched(mask, i * lanes_, walk.stride))));
    }
  }
  std::vector<int> lanes(lanes_);
  for (int lane = 0; lane < lanes_; ++lane) lanes[lane] = stream + lane * walk.stride;
  return Shuffle(run->vectors, lanes);
}

// Loads no further than the last lane's element, so the last vector overlaps the one before it.
Value Scope::LoadSpan(BufferId buffer, const LaneWalk& walk, Value mask) {
  const int64_t span = (lanes_ - 1) * walk.stride + 1;
  std::vector<Value> vectors;
  for (int64_t next = 0; next < span; next += lanes_) {
    const int64_t first = std::min(next, span - lanes_);
    vectors.push_back(
        builder_->Load(builder_->Bind(buffer), Offset(buffer, walk.start + first), lanes_,
                       {.mask = Stretched(mask, first, walk.stride, /*skips_gaps=*/true)}));
  }
  const int64_t overlap = RoundUp(span, lanes_) - span;
  std::vector<int> lanes(lanes_);
  for (int lane = 0; lane < lanes_; ++lane) {
    const int64_t element = lane * walk.stride;
    lanes[lane] = element < span + overlap - lanes_ ? element : element + overlap;
  }
  return Shuffle(vectors, lanes);
}

void Scope::WriteContiguous(BufferId buffer, const Index& start, Value value, Value mask,
                            Value streams) {
  KernelBuilder& b = *builder_;
  const ir::MemoryId memory = b.Bind(buffer);
  const Value offset = Offset(buffer, start);
  const ir::Access access = Contiguous(buffer, start, mask);
  const auto store = [&] { b.Store(memory, offset, value, access); };
  const int bytes = std::min(value.lanes() * SizeOf(value.dtype()), b.target().vector_bytes());
  if (!streams || access.mask || bytes < 16) return store();
  const Value is_aligned = Eq(b.Address(memory, offset) & (bytes - 1), 0);
  const auto stream = [&] {
    b.Store(memory, offset, value, {.alignment = bytes, .hint = ir::Hint::kStreaming});
  };
  b.If(streams & is_aligned, stream, store);
}

// Stores that fill each other's gaps, as the parts of a complex number do, become whole vectors.
bool Scope::WriteInterleaved(std::span<const PendingStore> stores, Value streams) {
  const int count = stores.size();
  const std::optional<LaneWalk> first = WalkOfLanes(*terms_, stores[0].store.offset);
  if (!first || first->stride != count || count == 1) return false;

  std::vector<Value> sources;
  for (int i = 0; i < count; ++i) {
    if (stores[i].store.offset != stores[0].store.offset + i) return false;
    sources.push_back(Splat(stores[i].value, lanes_));
  }
  for (int i = 0; i < count; ++i) {
    std::vector<int> lanes(lanes_);
    for (int lane = 0; lane < lanes_; ++lane) {
      const int element = i * lanes_ + lane;
      lanes[lane] = element % count * lanes_ + element / count;
    }
    WriteContiguous(stores[0].store.buffer, first->start + i * lanes_, Shuffle(sources, lanes),
                    Stretched(Mask(), i * lanes_, count), streams);
  }
  return true;
}

void Scope::WriteOne(const PendingStore& pending, Value streams) {
  const auto& [buffer, offset, needed] = pending.store;
  const std::optional<LaneWalk> walk = WalkOfLanes(*terms_, offset);
  if (walk && walk->stride == 1) {
    return WriteContiguous(buffer, walk->start, Splat(pending.value, lanes_), Mask(), streams);
  }
  const Value position = Offset(buffer, offset);
  const Value value =
      position.lanes() == 1 ? Lane(pending.value, 0) : Splat(pending.value, position.lanes());
  builder_->Store(builder_->Bind(buffer), position, value, {.mask = MaskFor(offset, Terms::kTrue)});
}

void Scope::Write(std::span<const PendingStore> stores,
                  const std::function<Value(BufferId)>& streams) {
  std::map<BufferId, std::vector<PendingStore>> by_buffer;
  for (const PendingStore& pending : stores) {
    if (pending.store.needed) by_buffer[pending.store.buffer].push_back(pending);
  }
  for (auto& [buffer, group] : by_buffer) {
    std::ranges::stable_sort(group, {}, [](const PendingStore& pending) {
      return pending.store.offset.constant.constant();
    });
    const Value condition = streams ? streams(buffer) : Value();
    if (WriteInterleaved(group, condition)) continue;
    for (const PendingStore& pending : group) WriteOne(pending, condition);
  }
}

void Scope::Prefetch(BufferId buffer, const Index& offset, int ahead, ir::Hint hint) {
  const std::optional<LaneWalk> walk = WalkOfLanes(*terms_, offset);
  if (!walk || walk->stride == 0 || std::abs(walk->stride) > kMostHostStreams) return;
  const int size = SizeOf(builder_->plan().ElementType(buffer));
  const int direction = walk->stride < 0 ? -1 : 1;
  const Value start = Convert(Offset(buffer, walk->start), kI64);
  for (int byte = 0; byte < std::abs(walk->stride) * lanes_ * size; byte += kLineBytes) {
    builder_->Prefetch(builder_->Bind(buffer), start + direction * (ahead + byte) / size, hint);
  }
}

}  // namespace kiln
