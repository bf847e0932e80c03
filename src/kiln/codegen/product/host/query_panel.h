#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kiln/codegen/product/host/operands.h"
#include "kiln/codegen/product/host/result_writer.h"

namespace kiln {

// A kernel in which a task takes one panel of queries through the keys, a block at a time.
// Everything is held transposed, with lanes along the queries. So nothing combines lanes, and keys
// and values are read where they lie, one element at a time.
class QueryPanel {
 public:
  // A multiple of any number of lanes.
  static constexpr int kBlockKeys = 96;
  // Fewer would leave most lanes idle, and their scores take little memory anyway.
  static constexpr int64_t kFewestQueries = 4;

  // `products` are queries times keys, all of one shape. `uses` are the terms that will be worked
  // out from them. `vectors` fixes the queries of a task.
  QueryPanel(Launcher& launcher, std::span<const Product> products, const Extent& width,
             std::span<const TermId> uses, std::optional<int> vectors = std::nullopt);

  // Keys or values, as a load that is cheap to make one element at a time.
  static TermId Readable(Launcher& launcher, const Product& shape, TermId term,
                         const SlotExtent& last, int summed_slot);

  KernelBuilder& builder() { return b_; }
  int lanes() const { return tile_.lanes; }
  int queries() const { return tile_.columns(); }
  ScoreMask::Tile tile() const { return {queries(), kBlockKeys}; }
  TermId WithLanes(TermId term) const;

  // Each has a line of queries for each key of a block, or for each position of a value.
  ir::MemoryId NewBlock();
  ir::MemoryId NewSums();
  ir::MemoryId products(size_t number) const { return products_[number].memory; }
  void Clear(ir::MemoryId sums);

  // The scope has the batch bound.
  void ForEachPanel(const std::function<void(Scope&, ir::Value panel)>& body);
  // Works out the products of each block that the mask does not rule out, and then calls `body`.
  void ForEachBlock(Scope& scope, ir::Value panel, const ScoreMask& mask,
                    const std::function<void(const Scope&, Span block)>& body);
  // One vector of the panel's queries.
  struct Vector {
    Scope scope;
    Span queries;
    ir::Value column;  // Where it is in a line.
  };
  void ForEachVector(const Scope& scope, ir::Value panel, const std::function<void(Vector&)>& body);
  // Calls `body` for each key, with its products defined, and its place in a block's memory.
  void ForEachKey(const Vector& vector, Span block,
                  const std::function<void(Scope&, ir::Value place)>& body);
  // Evaluates a term there.
  ir::Value Evaluate(Scope& at, TermId term);

  // Adds the weights times the values to the sums, after scaling those by a line of `decay`.
  void AddValues(const Scope& scope, Span block, ir::MemoryId weights, TermId values,
                 ir::MemoryId sums, std::optional<ir::MemoryId> decay = std::nullopt);
  ResultWriter WriterFor(const Epilogue& epilogue) const;
  // `scale` gives the factors for the vector at a column.
  void Write(const ResultWriter& writer, const Scope& scope, ir::Value panel, ir::MemoryId sums,
             const std::function<ir::Value(ir::Value)>& scale = nullptr);
  // It does nothing unless `runs` is 1.
  void Launch(const ResultWriter& writer, const std::string& name, const Extent& runs = 1);

 private:
  struct Packed {
    const Product& product;
    Packer packer;
    Extent depth;  // Padded.
    ir::MemoryId queries;
    ir::MemoryId memory;
  };

  // A load, such as a bias, that is contiguous along the keys.
  struct TurnedLoad {
    TermId use;
    Packer packer;
    ir::MemoryId memory;
  };

  void FindTurnedLoads(std::span<const TermId> uses);
  std::vector<ir::Value> LoadLine(ir::MemoryId memory, ir::Value line);
  void MultiplyByKeys(const Scope& scope, Span block, const Packed& packed);

  Launcher& launcher_;
  Terms& terms_;
  PlanBuilder& plan_;
  const Product& shape_;
  const SlotExtent queries_;
  const SlotExtent width_;
  const TileShape tile_;
  const TileShape value_tile_;
  const Extent padded_width_;
  const Extent panels_;
  KernelBuilder b_;
  const ir::MemoryId results_;  // Of one vector of queries, row by row.
  std::vector<Packed> products_;
  std::vector<TermId> uses_;
  std::vector<TurnedLoad> turned_;
};

}  // namespace kiln
