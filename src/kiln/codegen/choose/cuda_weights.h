#pragma once

// What the cost model counts on a GPU. bench/schedules/fit.py rewrites the weights.
// clang-format off
#define KILN_CUDA_COUNTS(X) \
  X(kLaunches,      kFixed,      2.38) \
  X(kCode,          kFixed,      0.143) \
  X(kLastWave,      kFixed,      0.292) \
  X(kTail,          kFixed,      0.0983) \
  X(kPhases,        kFixed,      0.226) \
  X(kRead,          kMemory,     1.18) \
  X(kWritten,       kMemory,     1.05) \
  X(kReread,        kMemory,     0.897) \
  X(kRefetched,     kMemory,     0.124) \
  X(kPicks,         kMemory,     1.19) \
  X(kRaggedWrites,  kMemory,     1.64) \
  X(kWriteBursts,   kMemory,     0.385) \
  X(kReadPieces,    kMemory,     0.0402) \
  X(kWrittenPieces, kMemory,     0.036) \
  X(kLoaded,        kOuterCache, 2.45) \
  X(kReadBursts,    kOuterCache, 0.361) \
  X(kStored,        kOuterCache, 1.76) \
  X(kPartlyStored,  kOuterCache, 2.66) \
  X(kSectors,       kInnerCache, 0.319) \
  X(kLines,         kInnerCache, 0.327) \
  X(kBankTurns,     kInnerCache, 0.907) \
  X(kShuffles,      kInnerCache, 0.942) \
  X(kSqueezes,      kInnerCache, 13.1) \
  X(kSpills,        kInnerCache, 43.6) \
  X(kArithmetic,    kIssue,      2.17) \
  X(kFunctions,     kIssue,      0.109) \
  X(kDivisions,     kIssue,      0.774) \
  X(kAccesses,      kIssue,      0.983) \
  X(kMasks,         kIssue,      0.797) \
  X(kCombines,      kIssue,      1.22) \
  X(kSetUp,         kIssue,      0.681) \
  X(kTrips,         kLatency,    0.636) \
  X(kNearTrips,     kLatency,    0.187) \
  X(kBarriers,      kLatency,    0.892) \
  X(kClusterWaits,  kLatency,    2.3) \
  X(kLookBacks,     kLatency,    4.7) \
  X(kSerial,        kLatency,    1.59) \
  X(kBlocks,        kLatency,    0.374)
// clang-format on
