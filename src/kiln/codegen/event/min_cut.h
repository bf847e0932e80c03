#pragma once

#include <cstdint>
#include <vector>

namespace kiln::event {

// A flow network. Dinic's algorithm finds its cheapest cut.
class FlowNetwork {
 public:
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;
  static constexpr int kUnbounded = 1 << 30;

  int AddVertex();
  void AddEdge(int from, int to, int capacity);
  // By vertex: whether it is on the source's side. Of equal cuts, this side is the smallest.
  std::vector<bool> Cut();

 private:
  struct Edge {
    int to;
    int capacity;
  };

  bool FindLevels();
  void Saturate();

  std::vector<Edge> edges_;  // Edge e ^ 1 is the reverse of edge e.
  std::vector<std::vector<int>> outgoing_{2};
  std::vector<int> levels_;
};

}  // namespace kiln::event
