#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "kiln/codegen/generate/scope.h"

// Transposing in registers, which is how the host reads memory against its grain.
namespace kiln {

// Transposes a square of vectors.
std::vector<ir::Value> Turn(std::vector<ir::Value> square);

// The side of the squares in which `lanes` rows of such elements are turned.
int SideOfSquares(const Cpu& cpu, int lanes, int element_bytes);

// For a kernel with lanes across rows that lie along memory. It turns a block of their columns in
// the thread's scratch, where each column is then one vector.
class TurnedRows {
 public:
  // Columns [first, last) of one sweep, in one vector of rows.
  struct Block {
    size_t sweep;
    ir::Value first;
    ir::Value last;
    ir::Value rows;  // How many of the lanes are rows that exist.
  };

  TurnedRows(Terms& terms, KernelBuilder& builder, const FusedKernel& kernel, int lanes,
             int block_columns);

  void Fill(const Scope& rows, const Block& block) const;
  // Gives a step its loads.
  void Read(Scope& step, const Block& block, ir::Value column) const;
  // Keeps the stores that must be turned back, and leaves the others.
  void Write(std::vector<PendingStore>& stores, const Block& block, ir::Value column) const;
  void Drain(const Scope& rows, const Block& block) const;
  // One step's share of the next block's loads, and of this block's stores.
  void Prefetch(Scope& rows, const Block& block, ir::Value column) const;

 private:
  struct Stream {
    BufferId buffer;
    Index offset;
    TermId start;  // Of the first lane's row.
    Extent pitch;
    ir::MemoryId scratch;
    std::optional<TermId> load;
    bool is_repeated = false;  // An earlier sweep has left its last block in the scratch.
  };
  // Gets where a square's rows are in the buffer, where it is in the scratch, and its columns'
  // mask.
  using SquareVisitor = std::function<void(std::span<const ir::Value>, ir::Value, ir::Value)>;

  void Add(Terms& terms, BufferId buffer, const Index& offset, std::optional<TermId> load);
  void ForSquares(const Scope& rows, const Block& block, const Stream& stream,
                  const SquareVisitor& visit) const;

  KernelBuilder& b_;
  const FusedKernel& kernel_;
  const int lanes_;
  const int block_columns_;
  std::vector<std::vector<Stream>> streams_;  // By sweep.
};

}  // namespace kiln
