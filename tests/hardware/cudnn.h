#pragma once

#include <cstdint>

#include "sdk/dtype.h"

namespace sol::testing {

// A 3 x 3 convolution that keeps the picture's size and channels, with the channels innermost.
struct Convolution {
  DType dtype;
  bool rounds;  // To TF32.
  int batch;
  int channels;
  int side;
};

// What the fastest of cuDNN's algorithms takes on that card. 0 if cuDNN is not installed, or declines.
double secondsInCudnn(const Convolution& problem, int index);

}  // namespace sol::testing
