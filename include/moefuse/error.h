// What the library throws. Every message names the argument, what arrived and what would work.
#pragma once

#include <stdexcept>

namespace moefuse {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A wrong value or shape.
struct ValueError : Error {
  using Error::Error;
};

// A wrong dtype.
struct TypeError : Error {
  using Error::Error;
};

// Valid, but not offered by this build or device.
struct UnsupportedError : Error {
  using Error::Error;
};

// The CUDA runtime or driver reported a failure.
struct DeviceError : Error {
  using Error::Error;
};

}  // namespace moefuse
