#pragma once

#include <string>

#include "kiln/graph/graph.h"

namespace kiln {

// Besides dropping names, unused nodes and repeats, and fixing the order, this respells:
//   - every sum, product, max, min or bit fold as kReduce, with a kReshape after it if needed;
//   - kTranspose as kPermute, and kCumSum as kPrefixScan;
//   - constants as their dtype holds them (their compute type for kAddScalar and kMulScalar).
// It drops a scan's listed consts, and the layout ops, folds and views that change nothing. Equal
// body nodes are merged even across scans: a placeholder means what the scan being run gives it.
Graph Canonicalize(const Graph& graph);
// The same, but it keeps kStopGradient, which changes no value and so is dropped for a compile.
Graph CanonicalizeForGradient(const Graph& graph);

// The bytes to hash for a canonical graph. They hold no name.
std::string CanonicalBytes(const Graph& canonical);

}  // namespace kiln
