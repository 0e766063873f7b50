// The host as the limit. Recording a gradient or casting for autocast in Python takes longer than stock's
// C++.
#pragma once

namespace fusewright {

// Whether stock's forward pass leaves the GPU waiting for the host in any case. The rates are an H100's.
constexpr bool is_brief_on_stock(double bytes, double products, bool is_float32) {
  constexpr double kHostMicroseconds = 25;  // of one of our calls with a gradient
  constexpr double kBytesPerMicrosecond = 3e6, kFloat32Products = 25e6, kHalfProducts = 400e6;
  return bytes / kBytesPerMicrosecond + products / (is_float32 ? kFloat32Products : kHalfProducts) <
         kHostMicroseconds;
}

}  // namespace fusewright
