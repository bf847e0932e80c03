// Passes that arrange a product's neighbours, so that its epilogue does their work.

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "kiln/codegen/choose/rewrites.h"
#include "kiln/codegen/generate/indexing/algorithms.h"
#include "kiln/codegen/memory_order.h"
#include "kiln/codegen/product/algorithms.h"
#include "kiln/codegen/rewrite/passes.h"

namespace kiln {
namespace {

Shape TotalShape(const Stage& product) {
  return Restrict({product.shape.begin(), product.shape.end() - 1}, ~product.folded);
}

std::vector<TermId> LoadsOf(const Terms& terms, const Stage& stage, BufferId buffer) {
  std::vector<TermId> loads = terms.Find(stage.Roots(), TermKind::kLoad);
  std::erase_if(loads, [&](TermId load) { return terms[load].id != buffer; });
  return loads;
}

// Whether the stage is a map with one point for each element of the buffer, and loads only that.
bool MapsEachOf(Terms& terms, const PlanBuilder& plan, const Stage& stage, BufferId buffer) {
  const std::vector<TermId> loads = LoadsOf(terms, stage, buffer);
  return stage.kind == Stage::Kind::kMap && loads.size() == 1 &&
         ElementCount(stage.shape) == plan.ElementsOf(buffer) &&
         terms[loads[0]].index == DenseOffset(terms, stage.shape);
}

// Offers each product to `change`, which may edit the section's stages, and says if it has.
template <typename Change>
void ChangeProducts(LoweredProgram& program, Change change) {
  for (Section& section : program.sections) {
    if (!MayReorder(section)) continue;
    std::set<BufferId> seen;
    for (size_t i = 0; i < section.stages.size();) {
      const Stage& stage = section.stages[i];
      const bool is_due = ProductAlgorithm::Of(stage) &&
                          seen.insert(stage.totals[0].buffer).second &&
                          IsBoundByNeighbours(program.terms, program.plan, stage);
      i = is_due && change(section.stages, i) ? 0 : i + 1;
    }
  }
}

// Takes the edited stages, if they have an order.
bool Adopt(const Terms& terms, std::vector<Stage>& stages, std::vector<Stage> edited) {
  if (!PutWritersFirst(terms, edited)) return false;
  stages = std::move(edited);
  return true;
}

std::vector<Stage*> ReadersOf(LoweredProgram& program, BufferId buffer) {
  std::vector<Stage*> readers;
  for (Section& section : program.sections) {
    for (Stage& stage : section.stages) {
      if (!LoadsOf(program.terms, stage, buffer).empty()) readers.push_back(&stage);
    }
  }
  return readers;
}

// The positions of the maps that can follow a product in its kernel.
std::set<size_t> EpilogueMaps(Terms& terms, const PlanBuilder& plan, std::span<const Stage> stages,
                              size_t product) {
  std::set<size_t> maps;
  std::set<BufferId> at_hand;
  std::set<BufferId> later;
  for (const Store& total : stages[product].totals) at_hand.insert(total.buffer);
  for (size_t i = product + 1; i < stages.size(); ++i) {
    const std::vector<BufferId> reads = Reads(terms, stages[i]);
    const bool joins =
        std::ranges::any_of(reads, [&](BufferId id) { return at_hand.contains(id); }) &&
        std::ranges::all_of(reads, [&](BufferId id) {
          return at_hand.contains(id) ? MapsEachOf(terms, plan, stages[i], id)
                                      : !later.contains(id);
        });
    if (joins) maps.insert(i);
    for (const Store& store : stages[i].Writes()) (joins ? at_hand : later).insert(store.buffer);
  }
  return maps;
}

// Other algorithms have accepted their operands as they are.
bool MayLoadOtherwise(const Stage* stage) {
  return stage->kind != Stage::Kind::kCustom || ProductAlgorithm::Of(*stage) != nullptr ||
         dynamic_cast<const ScatterAlgorithm*>(stage->algorithm.get()) != nullptr;
}

// Whether two right operands are loads that differ only in where they start.
bool AreLaidOutAlike(const Terms& terms, TermId first, TermId second) {
  const Term& a = terms[Narrowest(terms, first)];
  const Term& b = terms[Narrowest(terms, second)];
  return a.kind == TermKind::kLoad && b.kind == TermKind::kLoad && a.dtype == b.dtype &&
         a.operands == b.operands && a.index.addends == b.index.addends;
}

bool CanPair(const Terms& terms, const Stage& first, const Stage& second) {
  const ProductAlgorithm* algorithm = ProductAlgorithm::Of(second);
  if (!algorithm || first.totals.size() + second.totals.size() != 2 ||
      first.values[0] != second.values[0]) {
    return false;
  }
  std::vector<TermId> values = second.values;
  const TermId partner = std::exchange(values[1], first.values[1]);
  return first.shape == second.shape && first.folded == second.folded && first.values == values &&
         ProductAlgorithm::Of(first)->node_type == algorithm->node_type &&
         AreLaidOutAlike(terms, first.values[1], partner);
}

// Whether these maps of an epilogue make all the large loads of values that have their shape.
bool LoadAllOf(const Terms& terms, std::span<const Stage> stages, const std::set<size_t>& maps,
               std::span<const TermId> values) {
  const std::vector<TermId> loads = FullLoads(terms, stages[*maps.rbegin()].shape, values);
  std::vector<TermId> roots;
  for (const size_t i : maps) std::ranges::copy(stages[i].values, std::back_inserter(roots));
  return !loads.empty() && std::ranges::includes(terms.Find(roots, TermKind::kLoad), loads);
}

// A map can join only a kernel that has already loaded what it loads.
bool PutSiblingsAfterEpilogue(LoweredProgram& program, std::vector<Stage>& stages, size_t product) {
  const std::set<size_t> maps = EpilogueMaps(program.terms, program.plan, stages, product);
  if (maps.empty()) return false;
  std::vector<Stage> edited;
  std::vector<Stage> siblings;
  const size_t last = *maps.rbegin();
  for (size_t i = 0; i < stages.size(); ++i) {
    const bool is_sibling = i < last && !maps.contains(i) && stages[i].kind == Stage::Kind::kMap &&
                            stages[i].shape == stages[last].shape &&
                            LoadAllOf(program.terms, stages, maps, stages[i].values);
    (is_sibling ? siblings : edited).push_back(stages[i]);
    if (i == last) std::ranges::copy(siblings, std::back_inserter(edited));
  }
  return !siblings.empty() && Adopt(program.terms, stages, std::move(edited));
}

// Stores an operand as a matrix along these two slots, in an epilogue that makes its main loads.
bool StoreInEpilogue(LoweredProgram& program, std::vector<Stage>& stages, size_t position, int side,
                     const std::array<int, 2>& slots) {
  Terms& terms = program.terms;
  const TermId operand = stages[position].values[side];
  const Shape matrix{stages[position].shape[slots[0]], stages[position].shape[slots[1]]};
  for (size_t other = 0; other < stages.size(); ++other) {
    if (!ProductAlgorithm::Of(stages[other])) continue;
    const std::set<size_t> maps = EpilogueMaps(terms, program.plan, stages, other);
    if (maps.empty() || ElementCount(stages[*maps.rbegin()].shape) != ElementCount(matrix))
      continue;
    const Stage& last = stages[*maps.rbegin()];
    const Index dense = DenseOffset(terms, last.shape);
    const Point digits = terms.Digits(dense, matrix);
    const TermId value = Rewriter(
        terms, {.axes = {{slots[0], digits[0]}, {slots[1], digits[1]}}})(Narrowest(terms, operand));
    if (!LoadAllOf(terms, stages, maps, {&value, 1})) continue;

    const DType dtype = terms[value].dtype;
    const BufferId buffer = program.plan.AddTemporary(dtype, ElementCount(matrix));
    const Index offset =
        terms.Axis(slots[0], matrix[0]) * matrix[1] + terms.Axis(slots[1], matrix[1]);
    std::vector<Stage> edited = stages;
    edited[position].values[side] =
        terms.Cast(terms.Load(buffer, dtype, offset), terms[operand].dtype);
    edited.insert(edited.begin() + static_cast<ptrdiff_t>(*maps.rbegin()) + 1,
                  {.shape = last.shape,
                   .values = {value},
                   .stores = {{buffer, dense}},
                   .origin = last.origin});
    if (Adopt(terms, stages, std::move(edited))) return true;
  }
  return false;
}

// Makes a pair of a product whose two halves of columns meet in a map. Its other readers must be
// maps of its shape, and each becomes two.
bool PairHalves(LoweredProgram& program, std::vector<Stage>& stages, size_t position) {
  Terms& terms = program.terms;
  PlanBuilder& plan = program.plan;
  Stage pair = stages[position];
  const int n = static_cast<int>(pair.shape.size()) - 2;
  const BufferId total = pair.totals[0].buffer;
  const Extent columns = pair.shape[n];
  const std::optional<Extent> half = DivideExactly(columns, 2);
  if (!half || pair.totals.size() != 1 || plan.IsOutput(total)) return false;
  const auto of_half = [&](int slot, int which) {
    return Rewriter(terms, {.axes = {{slot, terms.Axis(slot, *half) + *half * which}}});
  };
  pair.shape[n] = *half;
  pair.values.push_back(of_half(n, 1)(pair.values[1]));
  pair.values[1] = of_half(n, 0)(pair.values[1]);
  if (!AreLaidOutAlike(terms, pair.values[1], pair.values.back())) return false;
  const Shape shape = TotalShape(pair);
  pair.totals.clear();
  for (int which = 0; which < 2; ++which) {
    pair.totals.push_back({plan.AddTemporary(plan.ElementType(total), ElementCount(shape)),
                           DenseOffset(terms, shape)});
  }

  std::vector<Stage> edited;
  bool has_gate = false;
  // False unless the stage loads only its own element of either half.
  const auto add = [&](Stage map) {
    const Index dense = DenseOffset(terms, map.shape);
    const Index first = dense + terms.FloorDiv(dense, *half) * *half;
    const std::vector<TermId> loads = LoadsOf(terms, map, total);
    Substitution halves;
    for (const TermId id : loads) {
      const Term& load = terms[id];
      if (load.index != first && load.index != first + *half) return false;
      halves.terms[id] = terms.Load(pair.totals[load.index == first ? 0 : 1].buffer, load.dtype,
                                    dense, load.operands[0]);
    }
    has_gate |= loads.size() == 2;
    Rewriter rewrite(terms, std::move(halves));
    map.Rewrite(rewrite);
    edited.push_back(std::move(map));
    return ElementCount(edited.back().shape) == ElementCount(shape);
  };
  size_t readers = 0;
  for (const Stage& stage : stages) {
    if (LoadsOf(terms, stage, total).empty()) {
      edited.push_back(&stage == &stages[position] ? pair : stage);
      continue;
    }
    ++readers;
    if (stage.kind != Stage::Kind::kMap || stage.shape.empty()) return false;
    const bool is_whole = stage.shape.back() == columns;
    for (int which = 0; which < (is_whole ? 2 : 1); ++which) {
      Stage map = stage;
      if (is_whole) {
        map.shape.back() = *half;
        Rewriter rewrite = of_half(static_cast<int>(map.shape.size()) - 1, which);
        map.Rewrite(rewrite);
      }
      if (!add(std::move(map))) return false;
    }
  }
  if (!has_gate || readers != ReadersOf(program, total).size()) return false;
  stages = std::move(edited);
  return true;
}

// Has the stages that cannot join a product load an output that its epilogue stores, in place of
// working that out again from the product's own result, which then needs no memory.
bool ReadEpilogueOutputs(LoweredProgram& program, std::vector<Stage>& stages, size_t product) {
  Terms& terms = program.terms;
  const BufferId total = stages[product].totals[0].buffer;
  const std::set<size_t> maps = EpilogueMaps(terms, program.plan, stages, product);
  std::vector<Stage> edited = stages;
  bool is_changed = false;
  for (size_t reader = product + 1; reader < stages.size(); ++reader) {
    if (maps.contains(reader) || stages[reader].kind == Stage::Kind::kCustom) continue;
    Substitution outputs;
    for (const TermId load : LoadsOf(terms, stages[reader], total)) {
      for (const size_t i : maps) {
        const Stage& map = stages[i];
        const Store& store = map.stores[0];
        if (!program.plan.IsOutput(store.buffer) || store.offset != DenseOffset(terms, map.shape))
          continue;
        const Index index = terms[load].index;
        Substitution there = Substitution::Of(terms.Digits(index, map.shape));
        const TermId guard = there.guard = terms[load].operands[0];
        const TermId value = Rewriter(terms, std::move(there))(map.values[0]);
        outputs.terms[value] = terms.Load(store.buffer, terms[value].dtype, index, guard);
      }
    }
    Rewriter rewrite(terms, std::move(outputs));
    edited[reader].Rewrite(rewrite);
    is_changed |= edited[reader].values != stages[reader].values;
  }
  return is_changed && Adopt(terms, stages, std::move(edited));
}

}  // namespace

void TurnProducts(LoweredProgram& program) {
  Terms& terms = program.terms;
  ChangeProducts(program, [&](std::vector<Stage>& stages, size_t position) {
    Stage& product = stages[position];
    const BufferId total = product.totals[0].buffer;
    const int n = static_cast<int>(product.shape.size()) - 2;
    const auto reads_down_columns = [&](const Stage* reader) {
      const int last = static_cast<int>(reader->shape.size()) - 1;
      return reader->kind == Stage::Kind::kMap && last >= 0 &&
             ElementCount(reader->shape) == program.plan.ElementsOf(total) &&
             std::ranges::all_of(LoadsOf(terms, *reader, total), [&](TermId load) {
               return StrideAlong(terms, terms[load].index, last) == product.shape[n];
             });
    };
    // Batches that share the right operand would no longer count as rows.
    const Shape shape = TotalShape(product);
    const AxisSet batches = AxesIn(shape) & (AxisBit(n - 1) - 1);
    const std::optional<int> grouped_slot = ProductAlgorithm::Of(product)->grouped_slot;
    if ((grouped_slot ? grouped_slot == kMSlot
                      : (batches & ~terms.AxesOf(product.values[1])) != 0) ||
        program.plan.IsOutput(total) || shape[n] == 1 ||
        !std::ranges::all_of(ReadersOf(program, total), reads_down_columns)) {
      return false;
    }
    std::swap(product.shape[n - 1], product.shape[n]);
    Point point = terms.Axes(product.shape);
    std::swap(point[n - 1], point[n]);
    Rewriter turn(terms, Substitution::Of(point));
    for (TermId& value : product.values) value = turn(value);
    std::swap(product.values[0], product.values[1]);
    const Shape turned = TotalShape(product);
    const DType dtype = program.plan.ElementType(total);
    product.totals = {
        {program.plan.AddTemporary(dtype, ElementCount(shape)), DenseOffset(terms, turned)}};
    point = terms.Axes(shape);
    std::swap(point[n - 1], point[n]);
    const TermId element =
        terms.Load(product.totals[0].buffer, dtype, Dot(point, DenseStrides(turned)));
    InlineMaps(program, {{total, Stage{.shape = shape, .values = {element}}}});
    return false;
  });
}

void PairProducts(LoweredProgram& program) {
  if (!HasPairedProducts(program.plan.target())) return;
  Terms& terms = program.terms;
  ChangeProducts(program, [&](std::vector<Stage>& stages, size_t first) {
    if (ProductAlgorithm::Of(stages[first])->is_scaled) return false;
    for (size_t second = first + 1; second < stages.size(); ++second) {
      const auto is_gate = [&](const Stage& map) {
        return MapsEachOf(terms, program.plan, map, stages[first].totals[0].buffer) &&
               MapsEachOf(terms, program.plan, map, stages[second].totals[0].buffer);
      };
      if (!CanPair(terms, stages[first], stages[second]) || std::ranges::none_of(stages, is_gate))
        continue;
      std::vector<Stage> edited = stages;
      edited[second] = stages[first];
      edited[second].values.push_back(stages[second].values[1]);
      edited[second].totals.push_back(stages[second].totals[0]);
      edited.erase(edited.begin() + static_cast<ptrdiff_t>(first));
      if (Adopt(terms, stages, std::move(edited))) return true;
    }
    return PairHalves(program, stages, first);
  });
}

void FillEpilogues(LoweredProgram& program) {
  ChangeProducts(program, [&](std::vector<Stage>& stages, size_t position) {
    return PutSiblingsAfterEpilogue(program, stages, position);
  });
  for (const int side : {0, 1}) {
    ChangeProducts(program, [&](std::vector<Stage>& stages, size_t position) {
      const TermId operand = Narrowest(program.terms, stages[position].values[side]);
      std::vector<int> slots;
      for (int slot = 0; slot < std::ssize(stages[position].shape); ++slot) {
        if ((program.terms.AxesOf(operand) & AxisBit(slot)) != 0) slots.push_back(slot);
      }
      if (program.terms[operand].kind == TermKind::kLoad || slots.size() != 2) return false;
      return StoreInEpilogue(program, stages, position, side, {slots[0], slots[1]}) ||
             StoreInEpilogue(program, stages, position, side, {slots[1], slots[0]});
    });
  }
}

void RoundStoredProducts(LoweredProgram& program) {
  Terms& terms = program.terms;
  ChangeProducts(program, [&](std::vector<Stage>& stages, size_t position) {
    return ReadEpilogueOutputs(program, stages, position);
  });
  ChangeProducts(program, [&](std::vector<Stage>& stages, size_t position) {
    const Stage product = stages[position];
    const DType dtype = ProductAlgorithm::Of(product)->node_type;
    if (SizeOf(dtype) != 2) return false;
    const Shape shape = TotalShape(product);
    for (const Store& total : product.totals) {
      std::vector<Stage*> readers = ReadersOf(program, total.buffer);
      std::set<const Stage*> joining;
      for (const size_t i : EpilogueMaps(terms, program.plan, stages, position))
        joining.insert(&stages[i]);
      if (program.plan.IsOutput(total.buffer) || !std::ranges::all_of(readers, MayLoadOtherwise) ||
          std::ranges::all_of(readers,
                              [&](const Stage* reader) { return joining.contains(reader); })) {
        continue;
      }
      const BufferId rounded = program.plan.AddTemporary(dtype, ElementCount(shape));
      const auto redirect = [&](TermId id) {
        const Term& load = terms[id];
        if (load.id != total.buffer) return id;
        return terms.Cast(terms.Load(rounded, dtype, load.index, load.operands[0]), load.dtype);
      };
      Rewriter rewrite(terms, {.load = redirect});
      for (Stage* reader : readers) reader->Rewrite(rewrite);
      stages.insert(stages.begin() + static_cast<ptrdiff_t>(position) + 1,
                    {.shape = shape,
                     .values = {terms.Cast(terms.Load(total.buffer, kF32, total.offset), dtype)},
                     .stores = {{rounded, total.offset}},
                     .origin = product.origin});
    }
    return false;
  });
}

}  // namespace kiln
