#include "kiln/codegen/generate/schedule.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>
#include <utility>
#include <vector>

#include "kiln/base/error.h"

namespace kiln {
namespace {

using Loops = decltype(KernelSchedule::loops);
using Fields = std::vector<std::pair<std::string_view, int*>>;

const std::array<std::pair<std::string_view, Loops>, std::variant_size_v<Loops>> kKinds = {{
    {"rows", RowSweep{}},
    {"columns", ColumnSweep{}},
    {"tiles", Tiles{}},
    {"host_rows", HostRowSweep{}},
    {"host_columns", HostColumnSweep{}},
    {"host_tiles", HostTiles{}},
    {"apart", Apart{}},
}};

// clang-format off
Fields FieldsOf(RowSweep& s) {
  return {{"lanes", &s.lanes}, {"team", &s.team}, {"batch", &s.batch}, {"block", &s.block},
          {"cluster", &s.cluster}, {"residents", &s.residents}, {"holds", &s.holds},
          {"stash", &s.stash}, {"shift", &s.shift}, {"slab", &s.slab}};
}
Fields FieldsOf(ColumnSweep& s) {
  return {{"lanes", &s.lanes}, {"width", &s.width}, {"depth", &s.depth}, {"batch", &s.batch},
          {"holds", &s.holds}, {"unroll", &s.unroll}};
}
Fields FieldsOf(Tiles& s) {
  return {{"read", &s.read}, {"write", &s.write}, {"read_lanes", &s.read_lanes},
          {"write_lanes", &s.write_lanes}, {"block", &s.block}};
}
Fields FieldsOf(HostRowSweep& s) { return {{"lanes", &s.lanes}, {"rows", &s.rows}, {"shift", &s.shift}}; }
Fields FieldsOf(HostColumnSweep& s) {
  return {{"lanes", &s.lanes}, {"tile", &s.tile}, {"visit", &s.visit}, {"unroll", &s.unroll},
          {"gather", &s.gather}, {"turn", &s.turn}};
}
Fields FieldsOf(HostTiles& s) { return {{"lanes", &s.lanes}, {"side", &s.side}}; }
Fields FieldsOf(Apart& /*apart*/) { return {}; }

Fields AllFields(KernelSchedule& s) {
  Fields fields = std::visit([](auto& loops) { return FieldsOf(loops); }, s.loops);
  fields.insert(fields.end(), {{"part", &s.part}, {"interleave", &s.interleave},
                               {"unrolled_axis", &s.unrolled_axis}, {"copies", &s.copies},
                               {"by_rows", &s.by_rows}, {"segments", &s.segments}});
  return fields;
}
// clang-format on

}  // namespace

std::string ToString(const KernelSchedule& schedule) {
  const auto& [name, default_loops] = kKinds[schedule.loops.index()];
  KernelSchedule copy = schedule;
  KernelSchedule plain{default_loops};
  const Fields fields = AllFields(copy);
  const Fields defaults = AllFields(plain);
  std::string text(name);
  for (size_t i = 0; i < fields.size(); ++i) {
    const auto [field, value] = fields[i];
    if (*value != *defaults[i].second) text += Format(" {}={}", field, *value);
  }
  return text;
}

std::string KindOf(const KernelSchedule& schedule) {
  std::string text = ToString(schedule);
  std::erase_if(text, [](char c) { return c == '=' || (c >= '0' && c <= '9'); });
  return text;
}

KernelSchedule ParseSchedule(std::string_view text) {
  const std::string_view name = text.substr(0, text.find(' '));
  const auto* kind = std::ranges::find(kKinds, name, [](const auto& entry) { return entry.first; });
  if (kind == kKinds.end()) Invalid("unknown kind of schedule {}", Quote(name));
  KernelSchedule schedule{kind->second};
  const Fields fields = AllFields(schedule);
  for (const auto part : std::views::split(text, ' ') | std::views::drop(1)) {
    const std::string_view word(part.begin(), part.end());
    const size_t equals = word.find('=');
    const auto field =
        std::ranges::find(fields, word.substr(0, equals), &Fields::value_type::first);
    if (field == fields.end() || equals == std::string_view::npos) {
      Invalid("a {} schedule has no setting {}", name, Quote(word));
    }
    const auto [end, error] =
        std::from_chars(word.begin() + equals + 1, word.end(), *field->second);
    if (error != std::errc() || end != word.end()) Invalid("{} needs a number", Quote(word));
  }
  return schedule;
}

}  // namespace kiln
