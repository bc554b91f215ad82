#include "moefuse/devices.h"

#include <gmock/gmock.h>

namespace moefuse {
namespace {

TEST(Devices, TheCpuComesFirstAndHasTheReference) {
  EXPECT_EQ(devices().front().device, Device{});
  EXPECT_THAT(backends({}), testing::Contains("reference"));
}

}  // namespace
}  // namespace moefuse
