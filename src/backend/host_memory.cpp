#include "backend/host_memory.h"

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <limits>
#include <optional>
#include <sstream>

namespace moefuse {
namespace {

// The number that follows `key` in the file, or that begins it.
std::optional<std::size_t> number_in(const std::filesystem::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct CgroupFiles {
  std::string_view controller;  // As /proc/self/cgroup names it.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* page_cache[2];
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"::", "sys/fs/cgroup", "memory.max", "memory.current", {"active_file", "inactive_file"}},
    {":memory:",
     "sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}}};

constexpr std::size_t kUnlimited = std::numeric_limits<std::ptrdiff_t>::max();

std::size_t left_in(const std::filesystem::path& group, const CgroupFiles& files) {
  const std::optional<std::size_t> limit = number_in(group / files.limit);
  if (!limit) return kUnlimited;
  std::size_t used = number_in(group / files.usage).value_or(0);
  for (const char* key : files.page_cache) {
    used -= std::min(used, number_in(group / "memory.stat", key).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

std::size_t available_host_bytes(const std::filesystem::path& root) {
  const std::optional<std::size_t> kibibytes = number_in(root / "proc/meminfo", "MemAvailable:");
  std::size_t least = kibibytes ? *kibibytes * 1024 : kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupFiles& files : kCgroupVersions) {
      const std::size_t at = line.find(files.controller);
      if (at == std::string::npos) continue;
      std::filesystem::path group = root / files.mount;
      least = std::min(least, left_in(group, files));
      const std::filesystem::path own = line.substr(at + files.controller.size());
      for (const auto& name : own.relative_path()) {
        least = std::min(least, left_in(group /= name, files));
      }
    }
  }
  return least;
}

std::string size_text(std::size_t bytes) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(2) << static_cast<double>(bytes) / 1e9 << " GB";
  return text.str();
}

}  // namespace moefuse
