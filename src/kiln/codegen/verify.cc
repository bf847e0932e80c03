#include "kiln/codegen/verify.h"

#include <algorithm>
#include <bit>
#include <set>

#include "kiln/base/error.h"

namespace kiln {
namespace {

size_t ValueCount(Monoid monoid) {
  if (monoid == Monoid::kMoments) return 4;
  return monoid <= Monoid::kXor ? 1 : 2;
}

// Takes stages in the order in which they run.
class Verifier {
 public:
  Verifier(const Terms& terms, const PlanBuilder& plan) : terms_(terms), plan_(plan) {}

  void BeginSection(const std::optional<Extent>& repeats) { repeats_ = repeats; }

  void CheckStage(const Stage& stage) {
    stage_ = &stage;
    CheckForm();
    // A recurrence loads its own state.
    if (stage.kind == Stage::Kind::kRecurrence) NoteWrites(stage);
    terms_.Walk(stage.Roots(), [&](TermId id) {
      CheckTerm(terms_[id]);
      return true;
    });
    NoteWrites(stage);
  }

  void CheckKernel(const FusedKernel& kernel) {
    is_fused_ = true;
    results_.clear();
    const std::vector<const Stage*> stages = kernel.Stages();
    for (const Stage* stage : stages) {
      for (const Store& store : stage->Writes()) results_.insert(store.buffer);
    }
    for (const Stage* stage : stages) CheckStage(*stage);
    for (const Sweep& sweep : kernel.sweeps) {
      for (const Stage& stage : sweep.stages) {
        stage_ = &stage;
        Expect(stage.shape == Shape{ElementCount(kernel.row_shape), sweep.length},
               "does not have its sweep's shape");
        Expect(!stage.IsOrdered() || stage.reverse == sweep.reverse, "runs against its sweep");
      }
    }
  }

  bool IsWritten(BufferId buffer) const { return written_.contains(buffer); }

 private:
  void Expect(bool holds, std::string_view fault) const {
    if (holds) return;
    const std::vector<Store> writes = stage_->Writes();
    Fail(ErrorCode::kInternal, "the stage of {} {}",
         writes.empty() ? "nothing" : plan_.NameOf(writes[0].buffer), fault);
  }

  void NoteWrites(const Stage& stage) {
    for (const Store& store : stage.Writes()) {
      if (store.needed) written_.insert(store.buffer);
    }
  }

  void CheckForm() const {
    using enum Stage::Kind;
    const Stage& stage = *stage_;
    const size_t count = stage.values.size();
    Expect(std::bit_width(stage.folded) <= std::ssize(stage.shape), "folds an axis that it lacks");
    Expect((stage.kind == kCustom) == (stage.algorithm != nullptr), "has the wrong algorithm");
    for (const Store& store : stage.Writes()) {
      Expect(!plan_.IsInput(store.buffer), "writes to an input");
      CheckBounds(store.buffer, store.offset);
    }
    if (stage.kind == kCustom) return;
    Expect(count > 0 && stage.stores.size() == (stage.kind == kFold ? 0 : count) &&
               stage.totals.size() == (stage.kind == kMap ? 0 : count) &&
               (stage.initial.empty() || stage.initial.size() == count),
           "does not have one place for each value");
    Expect(stage.kind != kMap || stage.folded == 0, "is a map that folds");
    Expect(!stage.IsOrdered() || std::has_single_bit(stage.folded), "is ordered along many axes");
    Expect((stage.kind != kFold && stage.kind != kScan) || count == ValueCount(stage.monoid),
           "has the wrong number of values for its monoid");
    const std::vector<Store> writes = stage.Writes();
    for (size_t i = 0; i < writes.size(); ++i) {
      Expect(plan_.ElementType(writes[i].buffer) == terms_[stage.values[i % count]].dtype,
             "stores the wrong dtype");
    }
    for (const Store& total : stage.totals) {
      Expect((terms_.AxesOf(total.offset) & stage.folded) == 0, "has a total for each step");
    }
  }

  // Only a sum of axes is sure to reach the ends of its range.
  void CheckBounds(BufferId buffer, const Index& offset) const {
    const bool is_exact = std::ranges::all_of(offset.addends, [&](const Index::Addend& addend) {
      return terms_[addend.atom].kind == TermKind::kAxis;
    });
    const Extent points = ElementCount(stage_->shape);
    if (!is_exact || !plan_.IsDense(buffer) || !points.IsConstant() || points == 0 ||
        repeats_.value_or(1) == 0) {
      return;
    }
    const std::optional<Range> range = terms_.RangeOf(offset);
    Expect(!range || !(IsBelow(range->lowest, 0) ||
                       IsBelow(plan_.ElementsOf(buffer) - range->highest, 1)),
           Format("reaches outside {}", plan_.NameOf(buffer)));
  }

  void CheckTerm(const Term& term) const {
    const Shape& shape = stage_->shape;
    if (term.kind == TermKind::kAxis) {
      // Fusion may number a fold's partial results by a further axis.
      Expect(term.id < std::ssize(shape) ? term.extent == shape[term.id] : is_fused_,
             "uses an axis that it lacks");
    } else if (term.kind == TermKind::kIteration) {
      Expect(repeats_ == term.extent, "uses the round of another section");
    } else if (term.kind == TermKind::kResult) {
      Expect(stage_->kind == Stage::Kind::kCustom || results_.contains(term.id),
             "uses a result of another kernel");
    } else if (term.kind == TermKind::kLoad) {
      Expect(plan_.IsInput(term.id) || IsWritten(term.id),
             Format("loads {} before it is stored", plan_.NameOf(term.id)));
      Expect(term.dtype == plan_.ElementType(term.id), "loads the wrong dtype");
      if (term.operands[0] == Terms::kTrue) CheckBounds(term.id, term.index);
    }
  }

  const Terms& terms_;
  const PlanBuilder& plan_;
  const Stage* stage_ = nullptr;
  std::optional<Extent> repeats_;
  std::set<BufferId> written_;
  bool is_fused_ = false;
  std::set<BufferId> results_;  // Of the kernel.
};

}  // namespace

void Verify(const LoweredProgram& program) {
  Verifier verifier(program.terms, program.plan);
  for (const Section& section : program.sections) {
    if (section.limit && !verifier.IsWritten(*section.limit)) {
      Fail(ErrorCode::kInternal, "a repeat's limit is not stored before it");
    }
    verifier.BeginSection(section.repeats);
    for (const Stage& stage : section.stages) verifier.CheckStage(stage);
  }
}

void Verify(const Terms& terms, const PlanBuilder& plan,
            const std::vector<FusedSection>& sections) {
  Verifier verifier(terms, plan);
  for (const FusedSection& section : sections) {
    verifier.BeginSection(section.repeats);
    for (const FusedKernel& kernel : section.kernels) verifier.CheckKernel(kernel);
  }
}

}  // namespace kiln
