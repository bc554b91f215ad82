#include "layer/tuning_file.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <limits>
#include <nlohmann/json.hpp>
#include <system_error>

#include "layer/checks.h"
#include "moefuse/devices.h"

namespace moefuse {
namespace {

using Json = nlohmann::json;
using Path = std::filesystem::path;

constexpr int kFileVersion = 1;
constexpr std::size_t kMaxMebibytes = 4;  // About 15,000 results.
constexpr std::size_t kMaxBytes = kMaxMebibytes << 20;
constexpr int kMaxDepth = 64;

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
  return {{"backend", layer.info.backend},
          {"hidden", spec.hidden},
          {"intermediate", spec.intermediate},
          {"num_experts", spec.num_experts},
          {"local_experts", spec.routed_experts},
          {"shared_experts", spec.shared_experts},
          {"activation", name_of(spec.activation)},
          {"gate_up", layer.built.w1_up.data.present() ? "pair" : name_of(layer.gate_up)},
          {"act_format", name_of(spec.act_format)},
          {"batch_invariant", spec.batch_invariant},
          {"w1", layout_of(layer.built.w1)},
          {"w2", layout_of(layer.built.w2)}};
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

TuneResult from_json(const Json& entry) {
  const auto count = [&](const char* name, int least, int most = std::numeric_limits<int>::max()) {
    const Json& value = entry.at(name);
    if (!value.is_number_integer() || value < least || value > most) {
      throw ValueError(message(name, " is ", value.dump()));
    }
    return value.get<int>();
  };
  return {.tokens = count("tokens", 1, kMaxTunedTokens),
          .top_k = count("top_k", 1, kMaxTopK),
          .chunk_size = count("chunk_size", 0),
          .tactic = {parse_kernel(entry.at("kernel").get<std::string>()), count("tile_tokens", 0),
                     count("gemm1_split", 0), count("gemm2_split", 0)},
          .microseconds = entry.at("microseconds"),
          .default_microseconds = entry.at("default_microseconds")};
}

struct Section {
  Json layer;
  std::vector<TuneResult> results;
};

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

std::vector<Section> read_sections(const Path& path, const Json& header) {
  Json document = read_document(path);
  std::vector<Section> sections;
  try {
    // Another version's file may have any structure.
    const bool readable = document.at("file_version") == kFileVersion;
    for (const Json& stored : readable ? document.at("layers") : Json::array()) {
      Section& section = sections.emplace_back(Section{stored.at("layer")});
      for (const Json& entry : stored.at("results")) section.results.push_back(from_json(entry));
    }
  } catch (const std::exception& error) {
    refuse(path, message("is damaged (", error.what(), ")"));
  }
  for (const char* field : {"file_version", "moefuse", "device", "multiprocessors"}) {
    if (document[field] == header[field]) continue;
    refuse(path, message("has ", field, " ", document[field].dump(), ", and here that is ",
                         header[field].dump()));
  }
  return sections;
}

void replace_file(const Path& path, const std::string& text) {
  const Path draft = Path(path) += ".new";
  const File file = open_file(draft, "we");
  require(std::fputs(text.c_str(), file.get()) >= 0 && std::fflush(file.get()) == 0 &&
              fsync(fileno(file.get())) == 0,
          "write", draft);
  std::filesystem::rename(draft, path);
}

}  // namespace

std::vector<TuneResult> read_tuning(const Path& path, const LayerState& layer) {
  const Json key = key_of(layer);
  for (const Section& section : read_sections(path, header_of(layer))) {
    if (section.layer != key) continue;
    for (const TuneResult& result : section.results) {
      const PassShape shape{result.tokens, result.top_k, result.chunk_size};
      if (layer.planner->is_candidate(result.tactic, shape)) continue;
      refuse(path, message("names a tactic for ", result.tokens, " tokens that this build lacks"));
    }
    return section.results;
  }
  return {};
}

void write_tuning(const Path& path, const LayerState& layer, std::span<const TuneResult> results) {
  // Writers take turns, so none loses another's results. Readers need no lock: a rename is atomic.
  const Path target = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  std::filesystem::create_directories(target.parent_path());
  const File lock = open_file(Path(target) += ".lock", "ae");
  require(flock(fileno(lock.get()), LOCK_EX) == 0, "lock", path);

  Json document = header_of(layer);
  std::vector<Section> sections;
  if (std::filesystem::exists(target)) sections = read_sections(path, document);
  const Json key = key_of(layer);
  auto ours = std::ranges::find(sections, key, &Section::layer);
  if (ours == sections.end()) ours = sections.insert(ours, Section{key});
  for (const TuneResult& result : results) {
    std::erase_if(ours->results, [&](const TuneResult& old) {
      return old.tokens == result.tokens && old.top_k == result.top_k &&
             old.chunk_size == result.chunk_size;
    });
    ours->results.push_back(result);
  }

  for (const Section& section : sections) {
    Json entries = Json::array();
    for (const TuneResult& result : section.results) entries.push_back(to_json(result));
    document["layers"].push_back({{"layer", section.layer}, {"results", entries}});
  }
  const std::string text = document.dump(2) + "\n";
  if (text.size() > kMaxBytes) {
    throw ValueError(message("the tuning file ", path, " would be larger than the limit of ",
                             kMaxMebibytes, " MiB; save to another"));
  }
  replace_file(target, text);
}

}  // namespace moefuse
