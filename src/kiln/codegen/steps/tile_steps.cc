#include "kiln/codegen/steps/tile_steps.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/generate/monoid.h"

namespace kiln::steps {

using ir::Value;

TileSteps::TileSteps(KernelBuilder& b, const Terms& terms, const StepWork& work,
                     const Tiling& tiling, Crew& crew, BlockView& view,
                     const std::vector<ir::MemoryId>& staged, const Checkpoints& checkpoints,
                     Value task)
    : b_(b),
      terms_(terms),
      work_(work),
      loop_(work.loop),
      tiling_(tiling),
      crew_(crew),
      view_(view),
      staged_(staged),
      checkpoints_(checkpoints),
      task_(task),
      lanes_(b.target().is_cuda() ? 1 : tiling.lanes.rows * tiling.lanes.columns) {
  const AxisSet vector_side = AxisBit(tiling.lanes.rows > 1 ? kRows : kColumns);
  for (const StepWork::Operand& resident : work.residents) {
    const int lanes = (resident.sides & vector_side) != 0 ? lanes_ : 1;
    residents_.push_back(NewArray(resident.term, lanes, crew.TilesPerThread(), false));
  }
  for (const Loop::Carry& carry : loop_.carries) {
    carries_.push_back(NewArray(carry.next, lanes_, crew.TilesPerThread(), false));
  }
}

TileSteps::Array TileSteps::NewArray(TermId like, int lanes, int rows, bool is_local) {
  const DType dtype = terms_[like].dtype;
  const int size = rows * tiling_.elements() * lanes;
  return {is_local ? b_.Local(dtype, size) : crew_.Own(dtype, size), lanes};
}

TileSteps::Values TileSteps::Get(const Array& array, Value row) const {
  const Value first = row * (tiling_.elements() * array.lanes);
  Values values(tiling_.elements());
  for (int i = 0; i < tiling_.elements(); ++i) {
    values[i] = b_.Load(array.memory, first + i * array.lanes, array.lanes);
  }
  return values;
}

void TileSteps::Put(const Array& array, Value row, const Values& values) const {
  const Value first = row * (tiling_.elements() * array.lanes);
  for (int i = 0; i < tiling_.elements(); ++i) {
    b_.Store(array.memory, first + i * array.lanes, Splat(values[i], array.lanes));
  }
}

TileSteps::Values TileSteps::Evaluate(Scopes& scopes, TermId term) const {
  Values values;
  for (LoopScope& scope : scopes) values.push_back(scope(term));
  return values;
}

void TileSteps::Define(Scopes& scopes, BufferId name, const Values& values) const {
  for (size_t i = 0; i < scopes.size(); ++i) scopes[i].scope.DefineResult(name, values[i]);
}

void TileSteps::Start(const Tile& tile) {
  Scopes scopes = view_.Elements(tile, {});
  for (size_t i = 0; i < residents_.size(); ++i) {
    Put(residents_[i], tile.turn, Evaluate(scopes, work_.residents[i].term));
  }
  const Value last_step = b_.Int(loop_.shape[kTime] - 1, view_.time_type());
  for (size_t i = 0; i < carries_.size(); ++i) {
    const Loop::Carry& carry = loop_.carries[i];
    const bool is_checkpointed = loop_.IsTwoWay() && !carry.is_reversed;
    Put(carries_[i], tile.turn,
        is_checkpointed ? LoadCheckpoint(tile, carry.name, last_step)
                        : Evaluate(scopes, carry.initial));
  }
}

void TileSteps::Finish(const Tile& tile) {
  Scopes scopes = view_.Elements(tile, {});
  for (size_t i = 0; i < carries_.size(); ++i) {
    Define(scopes, loop_.carries[i].name, Get(carries_[i], tile.turn));
  }
  for (const Loop::Output& output : loop_.outputs) {
    if (output.folded != AxisBit(kTime)) continue;
    for (LoopScope& scope : scopes) scope.Write(output.store, scope(output.value));
  }
}

TileSteps::State TileSteps::Resume(const Tile& tile) const {
  State state;
  const int columns = tiling_.tile.columns;
  for (size_t i = 0; i < residents_.size(); ++i) {
    Values& values = state.residents.emplace_back(Get(residents_[i], tile.turn));
    // Equal values share a register, and the other copies are dead code.
    const AxisSet sides = work_.residents[i].sides;
    for (int at = 0; at < tiling_.elements(); ++at) {
      values[at] = values[((sides & AxisBit(kRows)) != 0 ? at / columns * columns : 0) +
                          ((sides & AxisBit(kColumns)) != 0 ? at % columns : 0)];
    }
  }
  for (const Array& carry : carries_) {
    std::vector<ir::Variable>& variables = state.carries.emplace_back();
    for (const Value value : Get(carry, tile.turn)) variables.push_back(b_.Var(value));
  }
  return state;
}

TileSteps::Values TileSteps::Current(const State& state, size_t carry) const {
  Values values;
  for (const ir::Variable& variable : state.carries[carry]) values.push_back(variable.Get());
  return values;
}

TileSteps::Scopes TileSteps::BeginStep(const Tile& tile, const State& state, Value first,
                                       Value step) {
  Scopes scopes = view_.Elements(tile, first + Convert(step, first.dtype()));
  for (size_t i = 0; i < residents_.size(); ++i) {
    Define(scopes, work_.residents[i].name, state.residents[i]);
  }
  const int columns = tiling_.tile.columns;
  for (size_t i = 0; i < staged_.size(); ++i) {
    const int side = std::countr_zero(work_.staged[i].sides);
    const Values line =
        crew_.Read(staged_[i], tile.first[side] + step * StrideOfSteps(tiling_, side), side);
    for (int at = 0; at < tiling_.elements(); ++at) {
      scopes[at].scope.DefineResult(work_.staged[i].name,
                                    line[side == kRows ? at / columns : at % columns]);
    }
  }
  for (size_t i = 0; i < carries_.size(); ++i) {
    Define(scopes, loop_.carries[i].name, Current(state, i));
  }
  return scopes;
}

TileSteps::Values TileSteps::FoldTile(const Tile& tile, Scopes& scopes,
                                      const Loop::Fold& fold) const {
  const Term& value = terms_[fold.value];
  Values totals(tiling_.tile[OtherSide(fold.side)]);
  for (int at = 0; at < tiling_.elements(); ++at) {
    const BySide<int> place{at / tiling_.tile.columns, at % tiling_.tile.columns};
    Value& total = totals[place[OtherSide(fold.side)]];
    LoopScope& scope = scopes[at];
    Value grown;
    if (total && fold.contracts && value.kind == TermKind::kApply && value.op == Op::kMul) {
      grown = MulAdd(scope(value.operands[0]), scope(value.operands[1]), total);
    } else {
      grown = Splat(scope(fold.value), lanes_);
      if (total) grown = Combine(fold.monoid, {total}, {grown})[0];
    }
    total = Select(view_.Exists(tile, fold.side, place[fold.side]), Tuple{grown},
                   total ? Tuple{total} : Identity(fold.monoid, {grown}))[0];
  }
  return totals;
}

void TileSteps::ShareFolds(const Tile& tile, Scopes& scopes, bool with_reversed) {
  for (const Loop::Fold& fold : loop_.folds) {
    if (!fold.is_shared || (fold.is_reversed && !with_reversed)) continue;
    Values totals;
    for (const Value row : FoldTile(tile, scopes, fold)) {
      totals.insert(totals.end(), tiling_.tile.columns, crew_.Share(fold.monoid, row));
    }
    Define(scopes, fold.name, totals);
  }
}

void TileSteps::Advance(Scopes& scopes, const State& state, bool is_reversed, Value exists) const {
  for (size_t i = 0; i < carries_.size(); ++i) {
    if (loop_.carries[i].is_reversed != is_reversed) continue;
    const Values next = Select(exists, Evaluate(scopes, loop_.carries[i].next), Current(state, i));
    for (size_t at = 0; at < next.size(); ++at) state.carries[i][at].Set(next[at]);
  }
}

// A GPU's loads from shared memory cannot pass a deposit, so only the steps of a batch overlap.
void TileSteps::TakeBatch(const Tile& tile, const State& state, Value first, Value count,
                          Value step, const std::function<void(Scopes&, Value)>& recall) {
  const bool is_reversed = loop_.IsTwoWay();
  const bool is_whole = loop_.shape[kTime].KnownFactor() % tiling_.batch == 0;
  std::vector<Partial> partials;
  for (int taken = 0; taken < tiling_.batch; ++taken) {
    const int later = is_reversed ? tiling_.batch - 1 - taken : taken;
    const Value exists = is_whole || later == 0 ? Value() : step + later < count;
    Scopes scopes = BeginStep(tile, state, first, step + later);
    for (LoopScope& each : scopes) each.scope.Restrict(exists);
    if (recall) recall(scopes, step + later);
    ShareFolds(tile, scopes, is_reversed);
    for (const Loop::Fold& fold : loop_.folds) {
      if (!fold.is_shared) partials.push_back({&fold, later, FoldTile(tile, scopes, fold)});
    }
    for (const Loop::Output& output : loop_.outputs) {
      if (output.folded != 0) continue;
      for (LoopScope& scope : scopes) scope.Write(output.store, scope(output.value));
    }
    Advance(scopes, state, is_reversed, exists);
  }
  crew_.Deposit(tile, step, partials);
}

void TileSteps::ForCheckpoint(
    const Tile& tile, BufferId carry, Value step,
    const std::function<void(ir::MemoryId, Value, int, int, ir::Access)>& access) const {
  const bool is_cuda = b_.target().is_cuda();
  const ir::MemoryId memory = b_.Bind(checkpoints_.buffers.at(carry));
  const int block = tiling_.block(kRows) * tiling_.block(kColumns);
  const Value interval = Convert(Max(step, 0) / tiling_.interval, kI64);
  const Value first = (interval * b_.Int(checkpoints_.tasks) + Convert(task_, kI64)) * block;
  // A warp's threads take a vector each, and the host's thread takes one whole tile.
  const int run = is_cuda ? std::min(tiling_.elements(), 4) : 1;
  const int bytes = std::min(run * SizeOf(b_.ElementType(memory)), kWidestGpuAccess);
  const Value own =
      first + Convert(tile.number, kI64) * (is_cuda ? run : tiling_.elements() * lanes_);
  for (int i = 0; i < tiling_.elements(); i += run) {
    access(memory, own + i * (is_cuda ? block / tiling_.elements() : lanes_), i, run,
           {.alignment = is_cuda ? bytes : 0});
  }
}

// There is none before the first step.
TileSteps::Values TileSteps::LoadCheckpoint(const Tile& tile, BufferId carry, Value step) const {
  Values values;
  ForCheckpoint(tile, carry, step,
                [&](ir::MemoryId memory, Value offset, int, int count, ir::Access access) {
                  access.mask = step >= 0;
                  const Value run = b_.Load(memory, offset, count * lanes_, access);
                  for (int i = 0; i < count; ++i) values.push_back(Lanes(run, i * lanes_, lanes_));
                });
  return values;
}

void TileSteps::RunForwards(const Tile& tile, Value first, Value count) {
  const State state = Resume(tile);
  const bool is_whole = loop_.shape[kTime].KnownFactor() % tiling_.interval == 0;
  const int unroll = b_.target().is_cuda() ? std::min(tiling_.interval, 8) / tiling_.batch : 1;
  b_.For(0, count, tiling_.interval, [&](Value begin) {
    for (size_t i = 0; i < carries_.size(); ++i) {
      if (!checkpoints_.buffers.contains(loop_.carries[i].name)) continue;
      const Values values = Current(state, i);
      ForCheckpoint(tile, loop_.carries[i].name, first + Convert(begin, first.dtype()),
                    [&](ir::MemoryId memory, Value offset, int at, int run, ir::Access access) {
                      b_.Store(memory, offset, Concat(std::span(values).subspan(at, run)), access);
                    });
    }
    const auto take = [&](Value step) {
      TakeBatch(tile, state, first, count, begin + step, nullptr);
    };
    const Value steps = b_.Int(tiling_.interval, kI32);
    b_.For(0, is_whole ? steps : Min(count - begin, steps), tiling_.batch, take, unroll);
  });
  for (size_t i = 0; i < carries_.size(); ++i) Put(carries_[i], tile.turn, Current(state, i));
}

void TileSteps::RunBackwards(const Tile& tile, Value first, Value count) {
  const State state = Resume(tile);
  const int steps = tiling_.interval;
  // On a GPU both loops are written out, which leaves these arrays in registers.
  const int unroll = b_.target().is_cuda() ? steps : 1;
  std::map<size_t, Array> states;  // By carry.
  for (size_t i = 0; i < carries_.size(); ++i) {
    if (loop_.carries[i].is_reversed) continue;
    states.emplace(i, NewArray(loop_.carries[i].next, lanes_, steps + 1, true));
    Put(states.at(i), b_.Int(0, kI32), Current(state, i));
  }
  std::map<TermId, Array> kept;
  for (const TermId term : work_.kept) kept.emplace(term, NewArray(term, lanes_, steps, true));

  const auto recompute = [&](Value step) {
    Scopes scopes = BeginStep(tile, state, first, step);
    for (LoopScope& each : scopes) each.scope.Restrict(step < count);
    ShareFolds(tile, scopes, false);
    Advance(scopes, state, false, {});
    for (const auto& [i, array] : states) Put(array, step + 1, Current(state, i));
    for (const auto& [term, array] : kept) Put(array, step, Evaluate(scopes, term));
  };
  if (!states.empty()) b_.For(0, steps, 1, recompute, unroll);
  for (const auto& [i, array] : states) {
    Put(carries_[i], tile.turn, LoadCheckpoint(tile, loop_.carries[i].name, first - 1));
  }

  const auto recall = [&](Scopes& scopes, Value step) {
    const auto define = [&](TermId term, const Values& values) {
      for (size_t at = 0; at < scopes.size(); ++at) scopes[at].Define(term, values[at]);
    };
    for (const auto& [i, array] : states) {
      const Loop::Carry& carry = loop_.carries[i];
      Define(scopes, carry.name, Get(array, step));
      if (work_.IsFull(terms_, carry.next)) define(carry.next, Get(array, step + 1));
    }
    for (const auto& [term, array] : kept) define(term, Get(array, step));
  };
  const auto go_back = [&](Value taken) {
    const Value step = steps - tiling_.batch - taken;
    b_.If(step < count, [&] { TakeBatch(tile, state, first, count, step, recall); });
  };
  b_.For(0, steps, tiling_.batch, go_back, unroll / tiling_.batch);
  for (size_t i = 0; i < carries_.size(); ++i) {
    if (loop_.carries[i].is_reversed) Put(carries_[i], tile.turn, Current(state, i));
  }
}

}  // namespace kiln::steps
