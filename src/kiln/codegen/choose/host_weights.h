#pragma once

// What the cost model counts on the host. Each count has a weight for cores without mask registers,
// and one for AVX-512. bench/schedules/fit.py rewrites them.
// clang-format off
#define KILN_HOST_COUNTS(X) \
  X(kLaunches,      kFixed,      0.0706, 0.0282) \
  X(kCode,          kFixed,      0.209, 0.272) \
  X(kWakings,       kFixed,      4.23, 3.03) \
  X(kRead,          kMemory,     0.363, 0.328) \
  X(kWritten,       kMemory,     0.684, 0.198) \
  X(kAllocated,     kMemory,     0.133, 0.141) \
  X(kStridedPages,  kMemory,     0.273, 0.0589) \
  X(kConflicts,     kMemory,     0.761, 0.1) \
  X(kReread,        kMemory,     0.395, 0.133) \
  X(kReadPieces,    kMemory,     0.363, 0.126) \
  X(kWrittenPieces, kMemory,     0.719, 0.906) \
  X(kOuterBytes,    kOuterCache, 0.667, 0.268) \
  X(kPartialBytes,  kOuterCache, 1.15, 11.9) \
  X(kStridedLines,  kOuterCache, 0.496, 0.181) \
  X(kInnerBytes,    kInnerCache, 0.757, 0.727) \
  X(kArithmetic,    kIssue,      0.322, 0.16) \
  X(kFunctions,     kIssue,      0.524, 0.261) \
  X(kDivisions,     kIssue,      0.463, 0.333) \
  X(kScalars,       kIssue,      0.336, 0.151) \
  X(kVectors,       kIssue,      0.21, 0.416) \
  X(kShuffles,      kIssue,      0.278, 0.244) \
  X(kInterleaves,   kIssue,      0.594, 0.244) \
  X(kGathered,      kIssue,      1.55, 0.814) \
  X(kScattered,     kIssue,      1.43, 0.913) \
  X(kMasked,        kIssue,      0.219, 0.0734) \
  X(kGuarded,       kIssue,      0.42, 0.0379) \
  X(kRowWork,       kIssue,      0.499, 0.303) \
  X(kWideMasked,    kIssue,      0.95, 0.783) \
  X(kSpills,        kIssue,      0.125, 0.912) \
  X(kScans,         kIssue,      0.43, 0.244) \
  X(kStates,        kIssue,      0.26, 0.0757) \
  X(kLoops,         kIssue,      0.526, 0.0816) \
  X(kVisits,        kIssue,      0.262, 0.179) \
  X(kLaneFolds,     kIssue,      0.605, 0.727) \
  X(kTurns,         kIssue,      0.236, 0.239) \
  X(kChains,        kLatency,    0.351, 0.354) \
  X(kPicks,         kLatency,    0.198, 0.0778) \
  X(kScanChains,    kLatency,    0.539, 0.496) \
  X(kRecurrences,   kLatency,    0.935, 0.856) \
  X(kRowChains,     kLatency,    0.384, 0.11)
// clang-format on
