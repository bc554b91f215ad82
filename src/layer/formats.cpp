// The names and sizes of the formats.
#include <algorithm>

#include "formats/table.h"
#include "layer/checks.h"
#include "layer/matrices.h"
#include "moefuse/quantized.h"

namespace moefuse {
namespace {

template <typename Info, std::size_t kCount>
constexpr auto names_of(const std::array<Info, kCount>& table) {
  std::array<std::string_view, kCount> names;
  std::ranges::transform(table, names.begin(), &Info::name);
  return names;
}

constexpr auto kFormatNames = names_of(kFormats);
constexpr auto kActFormatNames = names_of(kActFormats);

}  // namespace

std::string_view name_of(Format format) {
  return name_at("format", static_cast<std::size_t>(format), kFormatNames);
}

std::string_view name_of(ActFormat format) {
  return name_at("act_format", static_cast<std::size_t>(format), kActFormatNames);
}

Format parse_format(std::string_view name) {
  if (name == name_of(ActFormat::kFp8Token)) return Format::kFp8Channel;
  return static_cast<Format>(find_name("format", name, kFormatNames));
}

ActFormat parse_act_format(std::string_view name) {
  return static_cast<ActFormat>(find_name("act_format", name, kActFormatNames));
}

Format storage_format(ActFormat format) {
  const std::string_view name = name_of(format);
  if (format == ActFormat::kAuto || format == ActFormat::kAdaptive) {
    throw ValueError(
        message("act_format is '", name, "', which only a layer can resolve; name a format"));
  }
  return stored_as(format);
}

int group_columns(Format format, std::optional<int> group_size) {
  const std::string_view name = name_of(format);
  const int own = format_info(format).block_columns;
  if (!group_size || (own > 0 && *group_size == own)) return own;
  if (format != Format::kInt4) {
    throw ValueError(message("group_size is ", *group_size, ", but the blocks of ", name,
                             " are fixed; only int4 has a choice"));
  }
  if (std::ranges::find(kInt4Groups, *group_size) == kInt4Groups.end()) {
    throw ValueError(message("group_size is ", *group_size, "; expected 32, 64 or 128"));
  }
  return *group_size;
}

double bytes_per_element(Format format, int columns, std::optional<int> group_size) {
  const int group = group_columns(format, group_size);
  if (columns < 1) throw ValueError(message("columns is ", columns, "; expected at least 1"));
  const FormatInfo& info = format_info(format);
  if (group == FormatInfo::kNoBlocks) return info.bits / 8.0;
  const double per_scale = static_cast<double>(info.block_rows) * (group > 0 ? group : columns);
  return info.bits / 8.0 + static_cast<double>(size_of(info.scale_dtype)) / per_scale;
}

}  // namespace moefuse
