#include <algorithm>
#include <ranges>
#include <set>

#include "kiln/codegen/rewrite/passes.h"

namespace kiln {

void RemoveUnusedStages(LoweredProgram& program) {
  std::set<BufferId> read;
  const auto is_used = [&](const Stage& stage) {
    const auto is_read = [&](const Store& store) {
      return program.plan.IsOutput(store.buffer) || read.contains(store.buffer);
    };
    return std::ranges::any_of(stage.stores, is_read) || std::ranges::any_of(stage.totals, is_read);
  };
  for (Section& section : program.sections | std::views::reverse) {
    // In a loop, a late stage may feed an early one.
    size_t known = 0;
    do {
      known = read.size();
      for (const Stage& stage : section.stages | std::views::reverse) {
        if (!is_used(stage)) continue;
        for (const BufferId buffer : Reads(program.terms, stage)) read.insert(buffer);
        if (section.limit) read.insert(*section.limit);
      }
    } while (section.repeats && read.size() != known);
    std::erase_if(section.stages, std::not_fn(is_used));
  }
  std::erase_if(program.sections, [](const Section& section) { return section.stages.empty(); });
}

}  // namespace kiln
