// How much of the host's memory a layer may take.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace moefuse {

// The least of what the kernel has available and what the process's cgroups have left. The page
// cache counts as free. `root` holds proc and sys.
std::size_t available_host_bytes(const std::filesystem::path& root = "/");

// As "1.25 GB".
std::string size_text(std::size_t bytes);

}  // namespace moefuse
