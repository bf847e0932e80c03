#include "kiln/codegen/choose/workload.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>
#include <set>
#include <unordered_map>

#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/split.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

constexpr int64_t kFar = 1'000'003;

int LanesIn(int64_t factor) { return std::gcd<int64_t>(factor, ir::kMostLanes); }

// How many lanes along a slot have one value of each term.
class Uniformity {
 public:
  Uniformity(const Terms& terms, int slot) : terms_(terms), slot_(slot) {}

  int operator()(TermId id) {
    if ((terms_.AxesOf(id) & AxisBit(slot_)) == 0) return ir::kMostLanes;
    if (const auto found = known_.find(id); found != known_.end()) return found->second;
    const Term& term = terms_[id];
    int lanes = term.kind == TermKind::kAxis ? 1 : ir::kMostLanes;
    for (const TermId operand : term.operands) lanes = std::min(lanes, (*this)(operand));
    for (const auto& [atom, weight] : term.index.addends) {
      const bool is_step = IsAxis(atom) && (weight == 1 || weight == -1);
      const bool rounds = term.kind == TermKind::kQuotient || term.kind == TermKind::kHolds;
      lanes = std::min(lanes, is_step && rounds ? LanesIn(std::gcd(term.extent.KnownFactor(),
                                                                   Start(term.index).KnownFactor()))
                                                : (*this)(atom));
    }
    return known_[id] = lanes;
  }

  bool IsAxis(TermId atom) const {
    return terms_[atom].kind == TermKind::kAxis && terms_[atom].id == slot_;
  }

  // The index without its step along the slot. One that counts down starts just above.
  Index Start(Index index) const {
    const auto step = std::ranges::find_if(index.addends, [&](auto& x) { return IsAxis(x.atom); });
    if (step == index.addends.end()) return index;
    if (step->weight == -1) index.constant += 1;
    index.addends.erase(step);
    return index;
  }

 private:
  const Terms& terms_;
  int slot_;
  std::unordered_map<TermId, int> known_;
};

// A position that is worked out from the axes, as in a resize, stays near the last one.
bool ComesFromData(const Terms& terms, TermId atom) {
  return !terms.Find({&atom, 1}, TermKind::kLoad).empty();
}

Walk WalkOf(const Terms& terms, Uniformity& uniform, const Index& offset, int slot) {
  Walk walk{.aligned = LanesIn(uniform.Start(offset).KnownFactor())};
  Extent carry;
  for (const auto& [atom, weight] : offset.addends) {
    if ((terms.AxesOf(atom) & AxisBit(slot)) == 0) continue;
    if (uniform.IsAxis(atom)) {
      if (walk.stride == 0) walk.stride = weight;
      continue;
    }
    walk.unbroken = std::min(walk.unbroken, uniform(atom));
    const bool is_picked = ComesFromData(terms, atom);
    terms.Walk({&atom, 1}, [&](TermId id) {
      const Term& term = terms[id];
      if (terms.IsPicked(atom) && uniform.IsAxis(id)) walk.stride = weight * (is_picked ? kFar : 1);
      if (term.kind != TermKind::kQuotient || (terms.AxesOf(id) & AxisBit(slot)) == 0) return true;
      if (walk.run == 0 || Nominal(term.extent) < walk.run || term.extent == walk.run.extent) {
        if (term.extent != walk.run.extent) carry = 0;
        walk.run = term.extent;
        if (is_picked) carry = IsBelow(weight, kFar) ? weight * kFar : weight;
        if (id == atom && carry == 0) carry = weight;
      }
      return false;
    });
  }
  if (walk.run != 0) walk.jump = carry;
  for (const auto& [atom, weight] : offset.addends) {
    const Term& term = terms[atom];
    const bool is_digit =
        term.kind == TermKind::kQuotient && (terms.AxesOf(atom) & AxisBit(slot)) != 0;
    if (is_digit && term.extent != walk.run.extent) walk.outer.emplace_back(term.extent, weight);
  }
  std::ranges::stable_sort(walk.outer, {}, [](const auto& level) { return level.first.value; });
  return walk;
}

void AddState(const Terms& terms, const Stage& stage, States& states) {
  ++states.count;
  for (const TermId value : stage.values) states.words += SizeOf(terms[value].dtype) > 4 ? 2 : 1;
  const auto add = [&](double step, double combine) {
    states.step += step;
    states.combine += combine;
  };
  const bool takes_elements =
      terms.AsConstant(stage.values[0]) || terms.AsConstant(stage.values.back());
  // clang-format off
  switch (stage.monoid) {
    case Monoid::kScaledSum: return add(takes_elements && !stage.IsOrdered() ? 9 : 14, 14);
    case Monoid::kMoments: return add(takes_elements ? 5 : 20, 24);
    case Monoid::kArgMin: case Monoid::kArgMax: return add(8, 8);
    case Monoid::kComplexMul: return add(6, 6);
    case Monoid::kAffine: return add(2, 2);
    default: return add(1, 1);
  }
  // clang-format on
}

class Describer {
 public:
  Describer(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel)
      : terms_(terms), plan_(plan), rows_(terms, kRowSlot), columns_(terms, kColumnSlot) {
    for (const Access& access : MainAccesses(terms, plan, kernel)) {
      main_.insert(access.buffer);
      if (StrideAlong(terms, access.offset, kColumnSlot) == 1) lead_ = access.offset;
    }
  }

  const std::optional<Index>& lead() const { return lead_; }

  SweepLoad Describe(const Sweep& sweep, Workload& workload) {
    SweepLoad load{.length = sweep.length, .level = sweep.level};
    std::set<TermId> indices;
    for (const TermId clamp : terms_.Find(RootsOf(sweep.stages), TermKind::kClamp))
      indices.insert(terms_[clamp].operands[0]);
    double all = 0;
    double fresh = 0;
    terms_.Walk(RootsOf(sweep.stages), [&](TermId id) {
      const Term& term = terms_[id];
      const bool is_new = seen_.insert(id).second;
      if (term.kind == TermKind::kLoad) {
        Stream& stream = AddStream(load, term.id, term.index, /*is_store=*/false);
        stream.is_picked = std::ranges::any_of(term.index.addends, [&](const auto& addend) {
          return ComesFromData(terms_, addend.atom);
        });
        stream.row.unguarded = rows_(term.operands[0]);
        stream.column.unguarded = columns_(term.operands[0]);
        stream.is_repeated = !is_new;
      }
      const Instructions own = InstructionsOf(term);
      if (terms_.AxesOf(id) != 0 && term.kind != TermKind::kAxis) {
        const bool is_data =
            IsFloat(term.dtype) || (term.kind == TermKind::kLoad && !indices.contains(id));
        const bool is_wide = is_data && (terms_.AxesOf(id) & AxisBit(kColumnSlot)) != 0;
        workload.widest_value =
            std::max(workload.widest_value, std::min(SizeOf(term.dtype), is_wide ? 8 : 4));
      }
      if ((terms_.AxesOf(id) & AxisBit(kColumnSlot)) == 0) {
        if (terms_.AxesOf(id) != 0) workload.row_cost += own.total();
        return true;
      }
      Add(load.along, columns_(id), own);
      Add(load.across, rows_(id), own);
      all += own.total();
      fresh += is_new ? own.total() : 0;
      return true;
    });
    if (all > 0) load.fresh = fresh / all;
    for (const Stage& stage : sweep.stages) {
      for (const Store& store : stage.stores) {
        if (store.needed) AddStream(load, store.buffer, store.offset, /*is_store=*/true);
      }
      for (const TermId value : stage.values) {
        const int bytes = SizeOf(terms_[value].dtype);
        workload.widest_value = std::max(workload.widest_value, std::min(bytes, 4));
      }
      if (stage.kind == Stage::Kind::kMap) continue;
      AddState(terms_, stage,
               stage.IsOrdered()  ? load.scans
               : FoldsRows(stage) ? load.column_folds
                                  : load.folds);
      workload.has_recurrence |= stage.kind == Stage::Kind::kRecurrence;
    }
    std::ranges::stable_partition(
        load.streams, [](const Stream& x) { return x.column.moves() && x.row.moves(); });
    std::map<BufferId, int> peers;
    for (Stream& stream : load.streams) stream.is_first = peers[stream.buffer]++ == 0;
    for (Stream& stream : load.streams) stream.peers = peers[stream.buffer];
    load.has_chained_scans = load.scans.count > 1 && HasChainedScans(terms_, sweep);
    return load;
  }

 private:
  Instructions InstructionsOf(const Term& term) const {
    const double cost = OwnCost(term);
    if (term.kind == TermKind::kLoad) return {};
    if (term.kind != TermKind::kQuotient)
      return cost > 3 ? Instructions{0, cost} : Instructions{cost};
    if (term.extent.IsConstant()) {
      return {.divisions = std::has_single_bit<uint64_t>(term.extent.constant()) ? 2.0 : 4.0};
    }
    // See KernelBuilder::Divide.
    return {.divisions = plan_.prefers_narrow_indices() ? 5.0 : 30.0};
  }

  static void Add(Work& work, int lanes, const Instructions& more) {
    Instructions& sum = work.by_lanes[std::countr_zero<unsigned>(lanes)];
    sum.arithmetic += more.arithmetic;
    sum.functions += more.functions;
    sum.divisions += more.divisions;
  }

  Stream& AddStream(SweepLoad& load, BufferId buffer, const Index& offset, bool is_store) {
    return load.streams.emplace_back(
        Stream{.buffer = buffer,
               .bytes = SizeOf(plan_.ElementType(buffer)),
               .elements = plan_.ElementsOf(buffer),
               .row = WalkOf(terms_, rows_, offset, kRowSlot),
               .column = WalkOf(terms_, columns_, offset, kColumnSlot),
               .aligned_if_shifted = lead_ ? LanesIn((offset - *lead_).KnownFactor()) : 1,
               .is_store = is_store,
               .is_main = main_.contains(buffer)});
  }

  Terms& terms_;
  PlanBuilder& plan_;
  Uniformity rows_;
  Uniformity columns_;
  std::set<BufferId> main_;
  std::optional<Index> lead_;
  std::set<TermId> seen_;
};

Instructions Sum(std::span<const Instructions> parts) {
  Instructions sum;
  for (const Instructions& part : parts) {
    sum = {sum.arithmetic + part.arithmetic, sum.functions + part.functions,
           sum.divisions + part.divisions};
  }
  return sum;
}

}  // namespace

void Size::Bind(const Sizes& sizes) {
  value = static_cast<double>(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    auto product = static_cast<double>(coefficient);
    for (const SymbolId symbol : symbols) {
      const auto size = sizes.find(symbol);
      product *= size == sizes.end() ? Nominal(Extent::Symbol(symbol)) : size->second;
    }
    value += product;
  }
}

int64_t Walk::At(int64_t position) const {
  constexpr double kFarthest = 0x1p40;
  const auto jumps = [&](double run, double jump) {
    return run < 1 ? 0 : std::floor(static_cast<double>(position) / run) * jump;
  };
  double offset = static_cast<double>(position) * stride + jumps(run, jump);
  for (const auto& [run, jump] : outer) offset += jumps(run, jump);
  return static_cast<int64_t>(std::fmod(offset, kFarthest));
}

Instructions Work::ForEachLane(int lanes) const {
  return Sum(std::span(by_lanes).first(std::countr_zero<unsigned>(lanes)));
}

Instructions Work::Once(int lanes) const {
  return Sum(std::span(by_lanes).subspan(std::countr_zero<unsigned>(lanes)));
}

Workload::Workload(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel)
    : rows(kernel.rows()),
      run(RunOfRows(terms, kernel)),
      row_cost(terms.Cost(RootsOf(kernel.row_stages))),
      folds_rows(HasFoldOfRows(kernel)),
      are_sweeps_alike(AreSweepsAlike(kernel)) {
  Describer describer(terms, plan, kernel);
  for (const Sweep& sweep : kernel.sweeps) {
    const SweepLoad& load = sweeps.emplace_back(describer.Describe(sweep, *this));
    has_constant_lengths &= sweep.length.IsConstant();
    has_scans |= load.scans.count > 0;
    has_chained_scans |= load.has_chained_scans;
  }
  can_shift = describer.lead() &&
              ShiftToAlign(terms, kernel, *describer.lead(), ir::kMostLanes).value_or(0) != 0;
  if (plan.target().is_cuda() && has_constant_lengths && !sweeps[0].only_maps())
    slabs = FindSlabs(terms, plan, kernel);
}

void Workload::Bind(const Sizes& sizes) {
  // A sampled symbol may be too small for an extent such as n - 8.
  const auto bind_count = [&](Size& count) {
    count.Bind(sizes);
    count.value = std::max(count.value, 1.0);
  };
  bind_count(rows);
  bind_count(run);
  for (SweepLoad& sweep : sweeps) {
    bind_count(sweep.length);
    for (Stream& stream : sweep.streams) {
      stream.elements.Bind(sizes);
      for (Walk* walk : {&stream.row, &stream.column}) {
        for (Size* size : {&walk->stride, &walk->run, &walk->jump}) size->Bind(sizes);
        for (auto& [run, jump] : walk->outer) {
          run.Bind(sizes);
          jump.Bind(sizes);
        }
      }
    }
  }
}

double Workload::longest() const {
  double length = 1;
  for (const SweepLoad& sweep : sweeps) length = std::max<double>(length, sweep.length);
  return length;
}

double Workload::cost() const {
  double sum = 0;
  for (const SweepLoad& sweep : sweeps) {
    sum += sweep.cost() + 3.0 * static_cast<double>(sweep.streams.size());
  }
  return std::max(sum, 1.0);
}

double Workload::BytesOf(const Stream& stream, const SweepLoad& sweep) const {
  const double points = (stream.row.moves() ? rows.value : 1) *
                        (stream.column.moves() ? sweep.length.value : 1) * stream.peers;
  return std::clamp<double>(stream.elements, 0, std::max(points, 0.0)) * stream.bytes;
}

double Workload::footprint() const {
  double bytes = 0;
  for (const SweepLoad& sweep : sweeps) {
    for (const Stream& stream : sweep.streams) {
      if (stream.is_first && !stream.is_repeated) bytes += BytesOf(stream, sweep);
    }
  }
  return bytes;
}

bool Workload::AnyStream(const std::function<bool(const Stream&)>& holds) const {
  return std::ranges::any_of(
      sweeps, [&](const SweepLoad& sweep) { return std::ranges::any_of(sweep.streams, holds); });
}

bool Workload::StepsWithin(bool along_rows, double stride) const {
  return AnyStream([&](const Stream& stream) {
    const Walk& walk = stream.Along(along_rows);
    return stream.is_main && walk.moves() && std::abs(walk.stride) <= stride;
  });
}

int Workload::LanesFor(int bytes) const {
  int widest = 1;
  for (const SweepLoad& sweep : sweeps) {
    for (const Stream& stream : sweep.streams) {
      if (stream.is_main && !(stream.bytes == 8 && stream.column.run != 0)) {
        widest = std::max(widest, stream.bytes);
      }
    }
  }
  return bytes / widest;
}

int Workload::AlignedLanes(bool along_rows, int lanes, bool is_shifted) const {
  int most = 1;
  for (const SweepLoad& sweep : sweeps) {
    for (const Stream& stream : sweep.streams) {
      const Walk& walk = stream.Along(along_rows);
      if (!stream.is_main || std::abs(walk.stride) != 1) continue;
      const int aligned = is_shifted ? stream.aligned_if_shifted : walk.aligned;
      most = std::max(most, std::min({lanes, aligned, walk.unbroken}));
    }
  }
  return most;
}

PermutationLoad::PermutationLoad(const Terms& terms, const Permutation& permutation)
    : shape(permutation.shape),
      read_order(permutation.read_order),
      extents(shape.begin(), shape.end()) {
  const Index& offset = terms[permutation.crossing[0]].index;
  read_start = offset.constant.KnownFactor();
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    read_strides.emplace_back(StrideAlong(terms, offset, axis).value_or(kFar));
  }
  for (const TermId load : permutation.crossing) crossing.push_back(terms[load].id);
  const auto [read, write] = SidesOfTiles(terms, permutation);
  read_length = ElementCount(ExtentsOf(permutation, read));
  write_length = ElementCount(ExtentsOf(permutation, write));
  has_adjacent_reads = read_strides.back().extent == read_length.extent;
  has_adjacent_writes = read.back() + 1 == write[0];
}

void PermutationLoad::Bind(const Sizes& sizes) {
  for (Size& size : extents) size.Bind(sizes);
  for (Size& size : read_strides) size.Bind(sizes);
  read_length.Bind(sizes);
  write_length.Bind(sizes);
}

bool Interleave(Stream& stream, const Workload& load, int ways) {
  Walk& row = stream.row;
  if (std::abs(stream.column.stride) != load.run * std::abs(row.stride)) {
    // Neighbouring lanes now take different columns of it.
    if (stream.column.moves()) row.unbroken = 1;
    return false;
  }
  const int64_t run = load.run.extent.KnownFactor() * ways;
  const bool has_runs = row.run != 0;
  row.unbroken = has_runs ? LanesIn(run) : ir::kMostLanes;
  row.aligned =
      LanesIn(has_runs ? std::gcd(run, (row.jump.extent + row.run.extent).KnownFactor()) : run);
  row.run.value *= ways;
  for (auto& level : row.outer) level.first.value *= ways;
  stream.column.stride.value *= ways;
  return true;
}

Pieces PiecesOf(const Stream& stream, double rows, double columns, int grain_bytes) {
  struct Digit {
    double stride;
    double count;
  };
  constexpr size_t kMostLevels = 2;
  std::array<Digit, 2 * (kMostLevels + 2)> digits{};
  auto* digit = digits.begin();
  for (const auto& [walk, count] : {std::pair(&stream.row, rows), {&stream.column, columns}}) {
    double covered = 1;
    const auto cover = [&](double run) {
      run = std::min({run, count, 0x1p40});
      if (run <= covered) return;
      *digit++ = {static_cast<double>(std::abs(walk->At(static_cast<int64_t>(covered)))),
                  run / covered};
      covered = run;
    };
    cover(walk->run);
    for (const auto& level : walk->outer | std::views::take(kMostLevels)) cover(level.first);
    cover(count);
  }
  std::ranges::sort(digits, {}, &Digit::stride);
  Pieces pieces;
  double span = 1;
  for (const auto& [stride, count] : digits) {
    if (count <= 1) continue;
    if (pieces.count == 1 && (stride - span) * stream.bytes < grain_bytes) {
      span += (count - 1) * stride;
    } else {
      pieces.count *= count;
    }
  }
  pieces.bytes = span * stream.bytes;
  return pieces;
}

}  // namespace kiln
