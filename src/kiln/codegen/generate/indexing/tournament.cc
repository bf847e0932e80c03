#include "kiln/codegen/generate/indexing/tournament.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/cuda/team.h"
#include "kiln/codegen/generate/indexing/algorithms.h"

namespace kiln {
namespace {

using ir::Value;

// Its tuples are a key and a position, so the earlier of equal keys wins.
constexpr Monoid kFirst = Monoid::kArgMin;

int64_t SmallestGroup(const Target& target) { return target.is_cuda() ? 256 : 64; }

// Near the root of the length, since a round looks through the winners and one group.
Extent GroupSize(PlanBuilder& plan, const Extent& length) {
  Extent size = SmallestGroup(plan.target());
  for (int64_t small = size.constant(); 8 * small * small < kLongestLine; small *= 4) {
    size += plan.LessEqual(8 * small * small, length) * (3 * small);
  }
  return size;
}

// A line belongs to a team: the lanes of a host thread, or some threads of a warp.
class Tournament {
 public:
  Tournament(const AxisView& view, const Sorting& sorting, const OrderedKeys& keys)
      : view_(view),
        plan_(view.plan),
        sorting_(sorting),
        keys_(keys),
        length_(sorting.length),
        is_cuda_(plan_.target().is_cuda()),
        size_(GroupSize(plan_, length_)),
        groups_(plan_.CeilDiv(length_, size_)) {
    if (is_cuda_) {
      constexpr int64_t kElementsPerThread = 8;
      const int64_t threads = length_.AsConstant().value_or(kLongestLine) / kElementsPerThread;
      team_ = groups_ == 1 ? std::bit_floor<uint64_t>(std::max<int64_t>(threads, 1)) : kWarpSize;
      lanes_ = view.inner == 1 && length_.KnownFactor() % 4 == 0 ? 4 : 1;
    } else {
      lanes_ = winner_lanes_ = plan_.target().vector_bytes() / SizeOf(sorting.key_type);
      counter_type_ = kI64;
      // A comparison selects cheaply only among lanes of its own width.
      if (sorting.key_type == kU64) position_type_ = kI64;
    }
    AxisView::Place place = view.OnLine(length_);
    place.position = Chunked(view.terms, plan_, length_, lanes_);
    operand_ = view.At(view.stage().values[0], place);
    room_ = groups_ == 1 ? 0 : plan_.CeilDiv(groups_, winner_lanes_) * winner_lanes_;
    winners_ = {plan_.AddTemporary(sorting.key_type, sorting.lines * room_),
                plan_.AddTemporary(position_type_, sorting.lines * room_)};
  }

  void AddLaunches() const {
    const Extent lines = sorting_.lines * plan_.LessEqual(1, view_.extent);
    // Few lines cannot keep the machine busy, so their groups get a team each.
    const Extent is_spread =
        plan_.LessEqual(lines, is_cuda_ ? 2048 : 16) * plan_.LessEqual(is_cuda_ ? 16 : 64, groups_);
    Launch("top k: winners of groups", lines * groups_ * is_spread, [&](const Member& member) {
      const Value groups = member.b.Int(groups_);
      const Value line = member.task / groups;
      Enter(member, line, Convert(member.task - line * groups, counter_type_), {});
    });
    Launch("top k: tournament", lines, [&](const Member& member) {
      KernelBuilder& b = member.b;
      if (groups_ != 1) {
        b.For(0, b.Int(groups_ * (1 - is_spread), counter_type_), 1,
              [&](Value group) { Enter(member, member.task, group, {}); });
      }
      PlayRounds(member);
    });
  }

 private:
  struct Member {
    KernelBuilder& b;
    Value task;    // The team's, as an i64.
    Value number;  // Within the team.
    Value leads;   // Whether it writes the team's results. Absent on the host.
  };

  void Launch(const std::string& name, const Extent& tasks,
              const std::function<void(const Member&)>& body) const {
    if (!is_cuda_) {
      constexpr int64_t kWorkPerKey = 16;
      return view_.LaunchTasks(
          name, tasks, sorting_.lines * length_ * kWorkPerKey,
          [&](KernelBuilder& b, Value task) { body({b, task, Zero(b, kI64)}); });
    }
    constexpr int kThreads = 128;
    const Extent blocks = plan_.CeilDiv(tasks, kThreads / team_);
    view_.LaunchBlocks(name, blocks, kThreads, [&](KernelBuilder& b) {
      const auto task_of = [&](Value thread) {
        return Wide(b.Block()) * (kThreads / team_) + Wide(thread / team_);
      };
      const Value task = task_of(b.Thread());
      const Value count = b.Int(tasks);
      const Value number = b.Thread() & (team_ - 1);
      // A warp shuffles as a whole, so its spare teams repeat the last task.
      b.If(task_of(b.Thread() & -kWarpSize) < count,
           [&] { body({b, Min(task, count - 1), number, Eq(number, 0) & (task < count)}); });
    });
  }

  void PlayRounds(const Member& member) const {
    KernelBuilder& b = member.b;
    const Value line = member.task;
    const Tuple before_all = {Zero(b, sorting_.key_type), b.Constant(position_type_, int64_t{-1})};
    const Accumulator last(kFirst, before_all, /*blocked=*/false);
    b.For(0, b.Int(view_.extent, counter_type_), 1, [&](Value rank) {
      last.Set(groups_ == 1 ? FirstInGroup(member, line, Zero(b, counter_type_), last.Get())
                            : FirstWinner(member, line));
      const Tuple winner = last.Get();
      const Value position = Convert(winner[1], counter_type_);
      if (groups_ != 1) Enter(member, line, position / b.Int(size_, counter_type_), winner);
      // The winner's key has lost the sign of a zero.
      b.If(member.leads, [&] {
        sorting_.write(b, line, rank, sorting_.read(b, line, {&position, 1})[0], position);
      });
    });
  }

  // Makes a group's winner its first element, or its first `after` that one. The member that stores
  // a winner is the one that loads it, so no barrier is needed.
  void Enter(const Member& member, Value line, Value group, const Tuple& after) const {
    KernelBuilder& b = member.b;
    const Tuple winner = FirstInGroup(member, line, group, after);
    b.If(Eq(group & (team_ - 1), member.number), [&] {
      for (const int i : {0, 1}) b.Store(b.Bind(winners_[i]), Place(b, line, group), winner[i]);
    });
  }

  Tuple FirstWinner(const Member& member, Value line) const {
    KernelBuilder& b = member.b;
    const Accumulator first(kFirst, Nothing(b, winner_lanes_), /*blocked=*/false);
    const Value groups = b.Int(groups_, counter_type_);
    const auto take = [&](Value group) {
      const Tuple winners = {b.Load(b.Bind(winners_[0]), Place(b, line, group), winner_lanes_),
                             b.Load(b.Bind(winners_[1]), Place(b, line, group), winner_lanes_)};
      const Value exists = b.LaneIndex(winners[1].type()) < Convert(groups - group, position_type_);
      first.Add(Select(exists, winners, Nothing(b, winner_lanes_)));
    };
    b.For(member.number, groups, team_ * winner_lanes_, take, Unrolling());
    return OfTeam(first);
  }

  Tuple FirstInGroup(const Member& member, Value line, Value group, const Tuple& after) const {
    KernelBuilder& b = member.b;
    Scope row(b, view_.terms, lanes_);
    row.Bind(kRowSlot, line);
    row.Hoist({&operand_, 1});
    const Accumulator first(kFirst, Nothing(b, lanes_), /*blocked=*/false);
    const auto take = [&](Value chunk, const std::optional<Extent>& length) {
      Scope scope = row.Nested();
      scope.BindChunk(chunk, 0, length);
      const Value key = sorting_.Compared(keys_.Encode(Splat(scope(operand_), lanes_)));
      const Value position =
          Convert(chunk, position_type_) * lanes_ + b.LaneIndex({position_type_, lanes_});
      Value counts = scope.Mask();
      if (!after.empty()) {
        counts = Both(counts, (key > after[0]) | (Eq(key, after[0]) & (position > after[1])));
      }
      first.Add(Select(counts, {key, position}, Nothing(b, lanes_)));
    };
    const Value chunks = b.Int(size_, counter_type_) / lanes_;
    const Value whole = b.Int(length_, counter_type_) / lanes_;
    const Value end = (group + 1) * chunks;
    b.For(
        group * chunks + member.number, Min(end, whole), team_,
        [&](Value chunk) { take(chunk, std::nullopt); }, Unrolling());
    if (length_.KnownFactor() % lanes_ != 0) b.If(whole < end, [&] { take(whole, length_); });
    return OfTeam(first);
  }

  Tuple OfTeam(const Accumulator& first) const {
    return FoldInWarp(kFirst, FoldLanes(kFirst, first.Get()), 1, team_);
  }

  // It comes after every element.
  Tuple Nothing(KernelBuilder& b, int lanes) const {
    return Identity(kFirst, {Zero(b, sorting_.key_type, lanes), Zero(b, position_type_, lanes)});
  }

  Value Place(KernelBuilder& b, Value line, Value group) const {
    return line * b.Int(room_) + Wide(group);
  }

  // A GPU thread must have several loads in flight.
  int Unrolling() const { return is_cuda_ ? 4 : 1; }

  const AxisView& view_;
  PlanBuilder& plan_;
  const Sorting& sorting_;
  const OrderedKeys& keys_;
  const Extent& length_;
  bool is_cuda_;
  Extent size_;  // Of a group.
  Extent groups_;
  Extent room_;  // For a line's winners.
  int team_ = 1;
  int lanes_ = 1;
  int winner_lanes_ = 1;
  DType counter_type_ = kI32;
  DType position_type_ = kI32;
  TermId operand_ = 0;
  std::array<BufferId, 2> winners_{};  // Keys and positions.
};

}  // namespace

Extent ReadsToSelect(const Target& target, const Extent& length, const Extent& k) {
  const double again =
      Nominal(k) * std::min(SmallestGroup(target) / std::max(Nominal(length), 1.0), 1.0);
  return 1 + static_cast<int64_t>(std::min<double>(again, kLongestLine));
}

Extent PrefersTournament(const AxisView& view, const Sorting& sorting) {
  // A round takes as long as sorting about this many keys: in one core or warp, and on a whole GPU.
  constexpr int64_t kKeysPerRound = 8;
  constexpr int64_t kKeysPerRoundOnGpu = 1 << 13;
  // So few rounds take no longer than the launches of a sort.
  constexpr int64_t kFewRounds = 64;
  PlanBuilder& plan = view.plan;
  const Extent& k = view.extent;
  if (IsBelow(k, (sorting.length.IsConstant() ? kKeysPerRound : kFewRounds) + 1)) return 1;
  Extent is_small = plan.LessEqual(k * kKeysPerRound, sorting.length);
  if (!plan.target().is_cuda()) return is_small;
  return is_small * plan.LessEqual(k * kKeysPerRoundOnGpu, sorting.lines * sorting.length +
                                                               kFewRounds * kKeysPerRoundOnGpu);
}

void SelectByTournament(const AxisView& view, const Sorting& sorting, const OrderedKeys& keys) {
  Tournament(view, sorting, keys).AddLaunches();
}

}  // namespace kiln
