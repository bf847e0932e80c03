#pragma once

#include "kiln/codegen/rewrite/lowered_program.h"

// The passes between lowering and fusion. Each keeps the program's meaning, and asks
// choose/rewrites.h whether its change pays on the target.
namespace kiln {

// Drops the stages that no output depends on. Lowering and the other passes leave many.
void RemoveUnusedStages(LoweredProgram& program);

// Works attention's scores out inside the products that use them, forward and backward, wherever
// nothing else needs them stored.
void FuseAttention(LoweredProgram& program);

// Runs recurrences in one kernel with the folds of their states, if those then need no memory.
// Where some run backwards over the states of others, as a gradient's do, it keeps checkpoints.
// `contracts` tells by origin which sums may take their products as multiply-adds.
void FoldWithinSteps(LoweredProgram& program, const std::vector<bool>& contracts);

// Swaps the operands of a product whose result is only read transposed, so that its readers can
// join its kernel.
void TurnProducts(LoweredProgram& program);

// Makes one stage of two products of the same left operand whose results meet in a map, as a gate's
// do. The two may be the halves of one product's columns.
void PairProducts(LoweredProgram& program);

// Has a product's epilogue also store a map, or another product's operand, if it loads all that
// this is made from.
void FillEpilogues(LoweredProgram& program);

// Rounds a 16-bit product that must go to memory, as the graph allows, and does not store it in
// f32.
void RoundStoredProducts(LoweredProgram& program);

// Makes one fold of a maximum and the sum of exp(x - maximum), so that a long row is read once.
void UseOnlineSoftmax(LoweredProgram& program);

// Takes a sum of squared deviations about the true mean, and not the rounded one. On a long row it
// uses Chan's update, which needs no mean and so shares the mean's pass.
void UseRunningVariance(LoweredProgram& program);

// Runs a scan or a recurrence in reverse if its results are read flipped, as a gradient's are.
// Their readers can then join its kernel.
void ReverseFlippedScans(LoweredProgram& program);

// Turns a recurrence x -> a * x + b into a scan of affine maps, whose steps need not wait in turn.
void ScanAffineRecurrences(LoweredProgram& program);

// Gives the values and positions of argmin and argmax the widths that the target selects fastest.
void SizeArgFolds(LoweredProgram& program);

// A fold can follow only one order in memory. If its inputs have two, this copies one of them
// through tiles, which costs less than reading it across its grain.
void TransposeStrayInputs(LoweredProgram& program);

// Folds some axes before the others, where that follows memory better.
void FoldInTwoSteps(LoweredProgram& program);

// Makes one map of those that fill a buffer with short runs, so that each line is filled at once.
void MergeShortCopies(LoweredProgram& program);

}  // namespace kiln
