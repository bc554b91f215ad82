#include "backend/host_memory.h"

#include <gtest/gtest.h>

#include <fstream>

namespace moefuse {
namespace {

class HostMemory : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemFree: 5 kB\nMemAvailable:  1000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  [[nodiscard]] std::size_t available() const { return available_host_bytes(root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "moefuse-" + std::to_string(getpid());
};

TEST_F(HostMemory, WithoutALimitItIsWhatTheKernelHasAvailable) {
  write("proc/self/cgroup", "0::/pod\n");
  write("sys/fs/cgroup/pod/memory.max", "max\n");
  EXPECT_EQ(available(), 1'024'000);
}

TEST_F(HostMemory, AnAncestorsLimitHoldsAndThePageCacheIsFree) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.max", "90000\n");
  write("sys/fs/cgroup/pod/memory.max", "9000\n");
  write("sys/fs/cgroup/pod/memory.current", "8000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 7700\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(available(), 1300);
}

TEST_F(HostMemory, TheFirstVersionOfCgroupsCountsToo) {
  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/outside/the/container\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n");
  EXPECT_EQ(available(), 7000);
}

}  // namespace
}  // namespace moefuse
