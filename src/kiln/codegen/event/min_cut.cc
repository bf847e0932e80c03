#include "kiln/codegen/event/min_cut.h"

#include <algorithm>

namespace kiln::event {

int FlowNetwork::AddVertex() {
  outgoing_.emplace_back();
  return std::ssize(outgoing_) - 1;
}

void FlowNetwork::AddEdge(int from, int to, int capacity) {
  outgoing_[from].push_back(std::ssize(edges_));
  edges_.push_back({to, capacity});
  outgoing_[to].push_back(std::ssize(edges_));
  edges_.push_back({from, 0});
}

bool FlowNetwork::FindLevels() {
  levels_.assign(outgoing_.size(), -1);
  levels_[kSource] = 0;
  std::vector<int> queue = {kSource};
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int edge : outgoing_[queue[i]]) {
      const auto [to, capacity] = edges_[edge];
      if (capacity == 0 || levels_[to] >= 0) continue;
      levels_[to] = levels_[queue[i]] + 1;
      queue.push_back(to);
    }
  }
  return levels_[kSink] >= 0;
}

// Fills every shortest path.
void FlowNetwork::Saturate() {
  std::vector<size_t> tried(outgoing_.size());
  std::vector<int> path;
  while (true) {
    const int vertex = path.empty() ? kSource : edges_[path.back()].to;
    if (vertex == kSink) {
      int flow = kUnbounded;
      for (const int edge : path) flow = std::min(flow, edges_[edge].capacity);
      for (const int edge : path) {
        edges_[edge].capacity -= flow;
        edges_[edge ^ 1].capacity += flow;
      }
      path.clear();
    } else if (tried[vertex] == outgoing_[vertex].size()) {
      if (path.empty()) return;
      levels_[vertex] = -1;  // A dead end.
      path.pop_back();
    } else {
      const int edge = outgoing_[vertex][tried[vertex]];
      if (edges_[edge].capacity > 0 && levels_[edges_[edge].to] == levels_[vertex] + 1) {
        path.push_back(edge);
      } else {
        ++tried[vertex];
      }
    }
  }
}

std::vector<bool> FlowNetwork::Cut() {
  while (FindLevels()) Saturate();
  std::vector<bool> reached;
  reached.reserve(levels_.size());
  for (const int level : levels_) reached.push_back(level >= 0);
  return reached;
}

}  // namespace kiln::event
