#include "layer/tuning_file.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
#include <tuple>

#include "layer/checks.h"
#include "moefuse/devices.h"

namespace moefuse {
namespace {

using Json = nlohmann::json;
using Path = std::filesystem::path;

// A new version must go on reading the older ones, and a new field of key_of() must match the
// layers that were stored without it.
constexpr int kFileVersion = 1;
constexpr std::size_t kMaxMebibytes = 4;  // About 15,000 results.
constexpr std::size_t kMaxBytes = kMaxMebibytes << 20;
constexpr int kMaxDepth = 64;
constexpr int kMaxLinks = 40;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

void require(bool succeeded, std::string_view action, const Path& path) {
  if (succeeded) return;
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(),
                          message("cannot ", action, " the tuning file ", path));
}

File open_file(const Path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode));
  require(file != nullptr, "open", path);
  return file;
}

[[noreturn]] void refuse(const Path& path, std::string_view problem) {
  throw ValueError(message("the tuning file ", path, " ", problem,
                           "; it is not used. Delete it, or name another, and tune again"));
}

Json header_of(const LayerState& layer) {
  const DeviceInfo device = device_info(layer.spec.device);
  return {{"file_version", kFileVersion},
          {"moefuse", version()},
          {"device", device.name},
          {"multiprocessors", device.multiprocessors}};
}

Json layout_of(const QuantizedView& weights) {
  return {{"format", name_of(weights.format)},
          {"scales_per_row", weights.scale.present() ? last_dimension(weights.scale) : 0},
          {"zero_points", weights.zero_point.present()},
          {"block_offset", weights.block_offset}};
}

// Everything about a layer that can change which tactic is fastest, or which exist.
Json key_of(const LayerState& layer) {
  const LayerSpec& spec = layer.spec;
  const Weights weights = layer.experts.layout(1);
  return {{"backend", layer.info.backend},
          {"hidden", spec.hidden},
          {"intermediate", spec.intermediate},
          {"num_experts", spec.num_experts},
          {"local_experts", spec.routed_experts},
          {"shared_experts", spec.shared_experts},
          {"activation", name_of(spec.activation)},
          {"gate_up", weights.w1_up.data.present() ? "pair" : name_of(layer.experts.gate_up())},
          {"act_format", name_of(spec.act_format)},
          {"batch_invariant", spec.batch_invariant},
          {"w1", layout_of(weights.w1)},
          {"w2", layout_of(weights.w2)}};
}

Json to_json(const TuneResult& result) {
  return {{"tokens", result.tokens},
          {"top_k", result.top_k},
          {"chunk_size", result.chunk_size},
          {"kernel", name_of(result.tactic.kernel)},
          {"tile_tokens", result.tactic.tile_tokens},
          {"gemm1_split", result.tactic.gemm1_split},
          {"gemm2_split", result.tactic.gemm2_split},
          {"microseconds", result.microseconds},
          {"default_microseconds", result.default_microseconds}};
}

// Empty if this build has no kernel of the entry's name.
std::optional<TuneResult> from_json(const Json& entry) {
  const auto count = [&](const char* name, int least, int most = std::numeric_limits<int>::max()) {
    const Json& value = entry.at(name);
    if (!value.is_number_integer() || value < least || value > most) {
      throw ValueError(message(name, " is ", value.dump()));
    }
    return value.get<int>();
  };
  TuneResult result{.tokens = count("tokens", 1, kMaxTunedTokens),
                    .top_k = count("top_k", 1, kMaxTopK),
                    .chunk_size = count("chunk_size", 0),
                    .tactic = {.tile_tokens = count("tile_tokens", 0),
                               .gemm1_split = count("gemm1_split", 0),
                               .gemm2_split = count("gemm2_split", 0)},
                    .microseconds = entry.at("microseconds"),
                    .default_microseconds = entry.at("default_microseconds")};
  try {
    result.tactic.kernel = parse_kernel(entry.at("kernel").get<std::string>());
  } catch (const ValueError&) {
    return std::nullopt;
  }
  return result;
}

// NOLINTNEXTLINE(misc-no-recursion): `levels` bounds it.
bool is_deeper_than(const Json& value, int levels) {
  if (!value.is_structured()) return false;
  if (levels == 0) return true;
  for (const Json& child : value) {  // NOLINT(readability-use-anyofallof)
    if (is_deeper_than(child, levels - 1)) return true;
  }
  return false;
}

// Copying, comparing and printing JSON all recurse, so they need the limit on depth.
Json read_document(const Path& path) {
  const File file = open_file(path, "re");
  std::string text(kMaxBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  require(std::ferror(file.get()) == 0, "read", path);
  if (text.size() > kMaxBytes) {
    refuse(path, message("is larger than the limit of ", kMaxMebibytes, " MiB"));
  }
  Json document;
  try {
    document = Json::parse(text);
  } catch (const Json::parse_error& error) {
    refuse(path, message("is damaged (not JSON at byte ", error.byte, ")"));
  } catch (const Json::exception& error) {
    refuse(path, message("is damaged (", error.what(), ")"));
  }
  if (is_deeper_than(document, kMaxDepth)) {
    refuse(path, message("is nested deeper than the limit of ", kMaxDepth, " levels"));
  }
  return document;
}

// The whole document, with every entry checked.
Json read_checked(const Path& path, const Json& header) {
  using Array = const Json::array_t&;
  Json document = read_document(path);
  try {
    // A later format may have any structure.
    if (document.at("file_version") == kFileVersion) {
      for (const Json& section : document.at("layers").get_ref<Array>()) {
        if (!section.contains("layer")) throw ValueError("a section names no layer");
        for (const Json& entry : section.at("results").get_ref<Array>()) from_json(entry);
      }
    }
  } catch (const std::exception& error) {
    refuse(path, message("is damaged (", error.what(), ")"));
  }
  for (const char* field : {"file_version", "device", "multiprocessors"}) {
    if (document[field] == header[field]) continue;
    refuse(path, message("has ", field, " ", document[field].dump(), ", and here that is ",
                         header[field].dump()));
  }
  return document;
}

// The entries for one kind of layer, which are added as an empty list if there are none.
Json& entries_of(Json& document, const LayerState& layer) {
  const Json key = key_of(layer);
  for (Json& section : document["layers"]) {
    if (section["layer"] == key) return section["results"];
  }
  document["layers"].push_back({{"layer", key}, {"results", Json::array()}});
  return document["layers"].back()["results"];
}

// The file that writing to `path` would change. weakly_canonical() stops at a link to a file that
// does not exist yet.
Path target_of(const Path& path) {
  Path target = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  for (int links = 0; std::filesystem::is_symlink(target); ++links) {
    errno = ELOOP;
    require(links < kMaxLinks, "find", path);
    target = std::filesystem::weakly_canonical(target.parent_path() /
                                               std::filesystem::read_symlink(target));
  }
  return target;
}

void replace_file(const Path& path, const std::string& text) {
  const Path draft = Path(path) += ".new";
  std::filesystem::remove(draft);  // A writer that was killed may have left one, in any mode.
  const File file = open_file(draft, "we");
  const int descriptor = fileno(file.get());
  if (struct stat old{}; stat(path.c_str(), &old) == 0) {
    // Only root may give a file away, and only a member may give it to a group.
    std::ignore = fchown(descriptor, old.st_uid, old.st_gid) == 0 ||
                  fchown(descriptor, static_cast<uid_t>(-1), old.st_gid) == 0;
    require(fchmod(descriptor, old.st_mode & ALLPERMS) == 0, "write", draft);
  }
  require(std::fputs(text.c_str(), file.get()) >= 0 && std::fflush(file.get()) == 0 &&
              fsync(descriptor) == 0,
          "write", draft);
  std::filesystem::rename(draft, path);
}

}  // namespace

std::vector<TuneResult> read_tuning(const Path& path, const LayerState& layer, const Warn& warn) {
  Json document = read_checked(path, header_of(layer));
  std::vector<TuneResult> results;
  for (const Json& entry : entries_of(document, layer)) {
    const std::optional<TuneResult> result = from_json(entry);
    if (result && layer.planner->is_candidate(
                      result->tactic, {result->tokens, result->top_k, result->chunk_size})) {
      results.push_back(*result);
      continue;
    }
    warn(message("the tuning file ", path, " names the tactic (", entry["kernel"].dump(), ", ",
                 entry["tile_tokens"].dump(), ", ", entry["gemm1_split"].dump(), ", ",
                 entry["gemm2_split"].dump(), ") for ", entry["tokens"].dump(),
                 " tokens with top_k ", entry["top_k"].dump(), ", which moefuse ", version(),
                 " lacks; the default serves until that size is tuned again"));
  }
  return results;
}

void write_tuning(const Path& path, const LayerState& layer, std::span<const TuneResult> results) {
  // Writers take turns, so none loses another's results. Readers need no lock: a rename is atomic.
  const Path target = target_of(path);
  std::filesystem::create_directories(target.parent_path());
  const File lock = open_file(Path(target) += ".lock", "ae");
  require(flock(fileno(lock.get()), LOCK_EX) == 0, "lock", path);

  const Json header = header_of(layer);
  Json document = std::filesystem::exists(target) ? read_checked(path, header) : header;
  document.update(header);
  auto& entries = entries_of(document, layer).get_ref<Json::array_t&>();
  for (const TuneResult& result : results) {
    std::erase_if(entries, [&](const Json& old) {
      return old["tokens"] == result.tokens && old["top_k"] == result.top_k &&
             old["chunk_size"] == result.chunk_size;
    });
    entries.push_back(to_json(result));
  }

  const std::string text = document.dump(2) + "\n";
  if (text.size() > kMaxBytes) {
    throw ValueError(message("the tuning file ", path, " would be larger than the limit of ",
                             kMaxMebibytes, " MiB; save to another"));
  }
  replace_file(target, text);
}

}  // namespace moefuse
