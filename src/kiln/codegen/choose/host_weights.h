#pragma once

// What the cost model counts on the host. bench/schedules/fit.py rewrites the weights.
// clang-format off
#define KILN_HOST_COUNTS(X) \
  X(kLaunches,      kFixed,      0.0282) \
  X(kCode,          kFixed,      0.272) \
  X(kWakings,       kFixed,      3.03) \
  X(kRead,          kMemory,     0.328) \
  X(kWritten,       kMemory,     0.198) \
  X(kAllocated,     kMemory,     0.141) \
  X(kStridedPages,  kMemory,     0.0589) \
  X(kReread,        kMemory,     0.133) \
  X(kReadPieces,    kMemory,     0.126) \
  X(kWrittenPieces, kMemory,     0.906) \
  X(kOuterBytes,    kOuterCache, 0.268) \
  X(kPartialBytes,  kOuterCache, 11.9) \
  X(kStridedLines,  kOuterCache, 0.181) \
  X(kInnerBytes,    kInnerCache, 0.727) \
  X(kArithmetic,    kIssue,      0.16) \
  X(kFunctions,     kIssue,      0.261) \
  X(kDivisions,     kIssue,      0.333) \
  X(kScalars,       kIssue,      0.151) \
  X(kVectors,       kIssue,      0.416) \
  X(kShuffles,      kIssue,      0.244) \
  X(kGathered,      kIssue,      0.814) \
  X(kScattered,     kIssue,      0.913) \
  X(kMasked,        kIssue,      0.0734) \
  X(kGuarded,       kIssue,      0.0379) \
  X(kRowWork,       kIssue,      0.303) \
  X(kWideMasked,    kIssue,      0.783) \
  X(kSpills,        kIssue,      0.912) \
  X(kScans,         kIssue,      0.244) \
  X(kStates,        kIssue,      0.0757) \
  X(kLoops,         kIssue,      0.0816) \
  X(kVisits,        kIssue,      0.179) \
  X(kLaneFolds,     kIssue,      0.727) \
  X(kTurns,         kIssue,      0.239) \
  X(kChains,        kLatency,    0.354) \
  X(kPicks,         kLatency,    0.0778) \
  X(kScanChains,    kLatency,    0.496) \
  X(kRecurrences,   kLatency,    0.856) \
  X(kRowChains,     kLatency,    0.11)
// clang-format on
