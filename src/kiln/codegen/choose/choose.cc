#include "kiln/codegen/choose/choose.h"

#include <set>

#include "kiln/base/format.h"
#include "kiln/codegen/choose/space.h"
#include "kiln/codegen/generate/accesses.h"

namespace kiln {
namespace {

// Each case costs a compile, so it must save this share of the time, averaged over all sizes.
constexpr double kLeastGain = 0.05;
constexpr int kMostCases = 5;
constexpr double kMostElements = 0x1p28;
// For a variant that expects large tensors.
constexpr int kMostLargeCases = 2;
constexpr double kFewestLargeElements = 0x1p22;
constexpr int64_t kUnbounded = INT64_MAX;

enum Side : uint8_t { kRows, kColumns };
using Bounds = std::array<int64_t, 2>;  // By Side.

// The sizes at which cases may part. A sample lies a little below each.
constexpr auto kRowBounds =
    std::to_array<int64_t>({4, 16, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20});
constexpr auto kColumnBounds =
    std::to_array<int64_t>({4, 16, 64, 256, 1 << 10, 4 << 10, 32 << 10, 512 << 10, 16 << 20});
// A split leaves few partial results.
constexpr int64_t kLongestPiece = 4 << 10;

// Gives the extent's open symbols one value, so that it comes to about `size`.
void Aim(const Extent& extent, double size, Sizes& sizes) {
  if (extent.IsConstant()) return;
  double rest = std::abs(static_cast<double>(extent.terms()[0].coefficient));
  int open = 0;
  for (const SymbolId symbol : extent.terms()[0].symbols) {
    open += sizes.contains(symbol) ? 0 : 1;
    rest *= sizes.contains(symbol) ? sizes[symbol] : 1;
  }
  const double value = std::max(std::round(std::pow(size / rest, 1.0 / std::max(open, 1))), 1.0);
  for (const Extent::Term& term : extent.terms()) {
    for (const SymbolId symbol : term.symbols) sizes.emplace(symbol, value);
  }
}

Sizes SizesOf(const Hints& hints) { return {hints.begin(), hints.end()}; }

class CaseFinder {
 public:
  CaseFinder(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel, Space space, bool is_piece)
      : plan_(plan), kernel_(kernel), space_(std::move(space)), is_piece_(is_piece) {
    for (const Sweep& sweep : kernel.sweeps) {
      if (!sweep.length.IsConstant()) lengths_.insert(sweep.length);
    }
    rows_ = kernel.rows();
    if (kernel.sweeps.empty()) {
      const Extent run = RunAlong(terms, kernel, kRowSlot, rows_);
      rows_ = *DivideExactly(rows_, run);
      if (!run.IsConstant()) lengths_.insert(run);
      longest_constant_ = run.AsConstant().value_or(1);
    }
    for (const Sweep& sweep : kernel.sweeps) {
      longest_constant_ = std::max(longest_constant_, sweep.length.AsConstant().value_or(1));
    }
  }

  bool HasUsualSize() const {
    return plan_.Usual(rows_) && std::ranges::all_of(lengths_, [&](const Extent& x) {
             return plan_.Usual(x).has_value();
           });
  }

  // The variant gives way to another at sizes far from these, so one case is enough.
  Case FindUsual(const Steering& steering) {
    std::optional<int64_t> longest;
    for (const Extent& length : lengths_) longest = std::max(longest, plan_.Usual(length));
    if (!rows_.IsConstant() || longest) space_.Bind(SizesOf(plan_.UsualSymbols()));
    if (longest) longest = std::max<int64_t>(*longest, 1);
    const std::vector<Candidate> candidates = space_.Candidates(longest);
    const Candidate& choice = candidates.at(steering ? steering(candidates) : 0);
    if (const auto most = LongestFor(choice.schedule))
      plan_.Assume(plan_.LessEqual(Columns(), *most));
    return {.kernel = kernel_, .choice = choice};
  }

  std::vector<Case> Find(int most_cases, bool expects_large, const Steering& steering) {
    Sample(expects_large);
    std::vector<Region> regions = {Best({{-1, -1}, {kUnbounded, kUnbounded}})};
    while (std::ssize(regions) < most_cases && Divide(regions)) {
    }
    std::vector<Case> cases;
    for (const Region& region : regions) {
      Case& next = cases.emplace_back(Case{.kernel = kernel_});
      AddGuard(region, next);
      for (const Point& point : points_) {
        if (region.Has(point.bounds)) space_.Bind(point.sizes);
      }
      next.choice = space_.Estimate(pool_[region.schedule]);
      if (!steering) continue;
      std::vector<Candidate> candidates = space_.Candidates(Longest(region.upper));
      std::erase_if(candidates,
                    [&](const Candidate& x) { return x.schedule == next.choice.schedule; });
      candidates.insert(candidates.begin(), next.choice);
      next.choice = candidates.at(steering(candidates));
    }
    return cases;
  }

 private:
  struct Point {
    Bounds bounds;
    Sizes sizes;
    double elements = 0;
    std::vector<double> losses;  // Of each schedule in the pool, against the best.
  };

  struct Region {
    bool Has(const Bounds& point) const {
      return lower[kRows] < point[kRows] && point[kRows] <= upper[kRows] &&
             lower[kColumns] < point[kColumns] && point[kColumns] <= upper[kColumns];
    }

    Bounds lower;  // Not included.
    Bounds upper;
    size_t schedule = 0;
    double loss = HUGE_VAL;
  };

  static std::optional<int64_t> Longest(const Bounds& upper) {
    return upper[kColumns] == kUnbounded ? std::nullopt : std::optional(upper[kColumns]);
  }

  // Pools the winners at each size, and estimates each of them at every size.
  void Sample(bool expects_large) {
    constexpr double kBelowBound = 0.75;
    const bool has_sweeps = !kernel_.sweeps.empty();
    for (const int64_t columns :
         std::span(kColumnBounds).first(lengths_.empty() ? 1 : kColumnBounds.size())) {
      if (is_piece_ && has_sweeps && columns > kLongestPiece) break;
      Sizes along;
      for (const Extent& length : lengths_)
        Aim(length, kBelowBound * static_cast<double>(columns), along);
      for (const int64_t rows : kRowBounds) {
        Sizes sizes = along;
        Aim(rows_, kBelowBound * static_cast<double>(rows), sizes);
        Size count(rows_);
        count.Bind(sizes);
        const auto length = static_cast<double>(lengths_.empty() ? longest_constant_ : columns);
        if (!points_.empty() && count * length > kMostElements) break;
        if (!points_.empty() && points_.back().sizes == sizes) points_.pop_back();
        const auto* bound = std::ranges::lower_bound(
            kRowBounds, count.value, {}, [](int64_t x) { return static_cast<double>(x); });
        points_.push_back(
            {{bound == kRowBounds.end() ? kUnbounded : *bound, columns}, sizes, count * length});
      }
    }
    const auto is_small = [](const Point& x) { return x.elements < kFewestLargeElements; };
    if (expects_large && !std::ranges::all_of(points_, is_small)) std::erase_if(points_, is_small);
    std::set<KernelSchedule> pool;
    for (const Point& point : points_) {
      space_.Bind(point.sizes);
      const bool is_bounded = !lengths_.empty() && !is_piece_;
      const std::vector<Candidate> candidates =
          space_.Candidates(is_bounded ? Longest(point.bounds) : std::nullopt);
      pool.insert(candidates[0].schedule);
      // One that is right at any length, and one that also takes a single launch.
      for (const bool is_single : {false, true}) {
        const auto general = std::ranges::find_if(candidates, [&](const Candidate& x) {
          return !LongestFor(x.schedule) && (!is_single || x.later.empty());
        });
        if (general != candidates.end() && points_.size() > 1) pool.insert(general->schedule);
      }
    }
    if (std::ranges::all_of(pool,
                            [](const KernelSchedule& x) { return LongestFor(x).has_value(); })) {
      pool.insert(space_.Candidates()[0].schedule);
    }
    pool_.assign(pool.begin(), pool.end());
    for (Point& point : points_) {
      space_.Bind(point.sizes);
      for (const KernelSchedule& schedule : pool_) {
        const bool fits = LongestFor(schedule).value_or(kUnbounded) >= point.bounds[kColumns];
        point.losses.push_back(pool_.size() == 1 ? 1
                               : fits            ? std::min(space_.Estimate(schedule).cost, 0x1p100)
                                                 : HUGE_VAL);
      }
      const double best = std::ranges::min(point.losses);
      for (double& loss : point.losses) loss = loss / best - 1;
    }
  }

  Region Best(Region region) const {
    region.loss = HUGE_VAL;
    for (size_t i = 0; i < pool_.size(); ++i) {
      if (LongestFor(pool_[i]).value_or(kUnbounded) < region.upper[kColumns]) continue;
      double loss = 0;
      for (const Point& point : points_) loss += region.Has(point.bounds) ? point.losses[i] : 0;
      if (loss < region.loss) std::tie(region.schedule, region.loss) = std::pair(i, loss);
    }
    return region;
  }

  // Makes the cut that gains the most, if that is enough.
  bool Divide(std::vector<Region>& regions) const {
    double most = kLeastGain * static_cast<double>(points_.size());
    std::optional<std::tuple<size_t, Region, Region>> best;
    for (size_t i = 0; i < regions.size(); ++i) {
      for (const Side side : {kRows, kColumns}) {
        if (side == kRows ? rows_.IsConstant() : lengths_.empty()) continue;
        for (const int64_t bound : side == kRows ? kRowBounds : kColumnBounds) {
          if (bound <= regions[i].lower[side] || bound >= regions[i].upper[side]) continue;
          Region below = regions[i];
          Region above = regions[i];
          below.upper[side] = above.lower[side] = bound;
          below = Best(below);
          above = Best(above);
          const double gain = regions[i].loss - below.loss - above.loss;
          const auto has_points = [&](const Region& region) {
            return std::ranges::any_of(points_,
                                       [&](const Point& x) { return region.Has(x.bounds); });
          };
          if (gain <= most || !has_points(below) || !has_points(above)) continue;
          most = gain;
          best = {i, below, above};
        }
      }
    }
    if (!best) return false;
    const auto& [i, below, above] = *best;
    regions[i] = below;
    regions.push_back(above);
    return true;
  }

  // An empty row counts as a long one, since a schedule that holds its row may load what is not
  // there.
  Extent Columns() const {
    Extent longest;
    for (const Extent& length : lengths_) {
      longest = plan_.Max(longest, length + plan_.LessEqual(length, 0) * (int64_t{1} << 40));
    }
    return longest;
  }

  void AddGuard(const Region& region, Case& to) const {
    for (const Side side : {kRows, kColumns}) {
      const auto add = [&](bool is_upper, int64_t bound) {
        const Extent within = plan_.LessEqual(side == kRows ? rows_ : Columns(), bound);
        to.guard *= is_upper ? within : 1 - within;
        to.condition += Format("{}{} {} {}", to.condition.empty() ? "" : " and ",
                               side == kRows ? "rows" : "columns", is_upper ? "<=" : ">", bound);
      };
      if (region.lower[side] >= 0) add(/*is_upper=*/false, region.lower[side]);
      if (region.upper[side] != kUnbounded) add(/*is_upper=*/true, region.upper[side]);
    }
  }

  PlanBuilder& plan_;
  const FusedKernel& kernel_;
  Space space_;
  const bool is_piece_;
  Extent rows_;
  std::set<Extent> lengths_;  // Those that are symbolic.
  int64_t longest_constant_ = 1;
  std::vector<Point> points_;
  std::vector<KernelSchedule> pool_;
};

// The symbols that could be why vectors are misaligned.
std::set<SymbolId> InnerSymbols(const FusedKernel& kernel) {
  std::set<SymbolId> symbols;
  const auto add = [&](const Extent& extent) {
    if (!extent.IsConstant()) symbols.insert(extent.terms()[0].symbols.back());
  };
  for (const Extent& extent : kernel.row_shape) add(extent);
  if (!kernel.sweeps.empty()) add(kernel.sweeps[0].length);
  return symbols;
}

}  // namespace

double Estimate(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel) {
  if (kernel.Stages().empty()) return 0;
  Space space(terms, plan, kernel, /*may_split=*/true);
  space.Bind(SizesOf(plan.UsualSymbols()));
  return space.Candidates().front().microseconds;
}

std::vector<Case> Choose(Terms& terms, PlanBuilder& plan, const FusedKernel& kernel, Role role,
                         bool expects_large, const Steering& steering) {
  const bool is_piece = role == Role::kPiece;
  constexpr int kUsualMultiple = 8;
  const auto is_constant = [](const Sweep& sweep) { return sweep.length.IsConstant(); };
  const bool may_split = !is_piece || std::ranges::all_of(kernel.sweeps, is_constant);
  Space space(terms, plan, kernel, may_split);
  int alignment = space.Alignment();
  CaseFinder finder(terms, plan, kernel, std::move(space), is_piece);
  if (finder.HasUsualSize()) return {finder.FindUsual(steering)};

  // Where a symbol stands in the way of a GPU's wide accesses, its usual values get cases of their
  // own.
  std::optional<std::tuple<SymbolId, FusedKernel, Space>> aligned;
  const auto multiple_below = [&](SymbolId symbol) {
    return plan.FloorDiv(Extent::Symbol(symbol), kUsualMultiple) * kUsualMultiple;
  };
  for (const SymbolId symbol : plan.target().is_cuda() && role == Role::kWhole
                                   ? InnerSymbols(kernel)
                                   : std::set<SymbolId>()) {
    FusedKernel known = kernel;
    Substitute(terms, known, {.symbols = {{symbol, multiple_below(symbol)}}});
    Space other(terms, plan, known, may_split);
    if (other.Alignment() <= alignment) continue;
    alignment = other.Alignment();
    aligned.emplace(symbol, std::move(known), std::move(other));
  }
  const int most_cases = is_piece              ? 1
                         : role == Role::kHalf ? 2
                         : expects_large       ? kMostLargeCases
                                               : kMostCases;
  std::vector<Case> cases = finder.Find(most_cases, expects_large, steering);
  if (!aligned) return cases;

  auto& [symbol, known, other] = *aligned;
  const Extent is_multiple = plan.LessEqual(Extent::Symbol(symbol), multiple_below(symbol));
  const auto restrict = [](Case& each, const Extent& holds, const std::string& condition) {
    each.guard *= holds;
    each.condition = condition + (each.condition.empty() ? "" : " and ") + each.condition;
  };
  for (Case& each : cases) restrict(each, 1 - is_multiple, "misaligned");
  for (Case& each : CaseFinder(terms, plan, known, std::move(other), is_piece)
                        .Find(most_cases, expects_large, steering)) {
    restrict(each, is_multiple, "aligned");
    cases.push_back(std::move(each));
  }
  return cases;
}

}  // namespace kiln
