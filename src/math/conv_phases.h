// Index maps of a convolution along one axis.
//
// In a transposed one, input i and kernel tap k meet at output  o = i * stride + k * dilation - padding.
// Write o + padding = step * stride + phase. All outputs of one phase use the same taps, at inputs that move
// with `step`: each phase is a dense convolution, and no inserted zero is ever multiplied.
//
// An ordinary convolution is its adjoint, and leads from o back to i. It fits the same maps as a single phase
// whose steps are `stride` inputs apart.
#pragma once

#include "math/integer.h"

namespace fusewright {

struct ConvAxis {
  int input;
  int output;
  int kernel;
  int stride;
  int padding;
  int dilation;
  bool is_ordinary = false;

  FUSEWRIGHT_HOST_DEVICE bool is_trivial() const {
    return input == 1 && output == 1 && kernel == 1 && stride == 1 && padding == 0;
  }
  FUSEWRIGHT_HOST_DEVICE int phases() const { return is_ordinary ? 1 : stride; }
  FUSEWRIGHT_HOST_DEVICE int output_shift() const { return is_ordinary ? 0 : padding; }
};

// The evenly spaced taps of one phase.
struct PhaseTaps {
  int count;
  int first;
  int kernel_step;
  int input_shift;
  int input_step;
  int step_length;

  FUSEWRIGHT_HOST_DEVICE int kernel_position(int tap) const { return first + tap * kernel_step; }
  FUSEWRIGHT_HOST_DEVICE int input_position(int step, int tap) const {
    return step * step_length - input_shift - tap * input_step;
  }
};

FUSEWRIGHT_HOST_DEVICE inline PhaseTaps taps_of_phase(const ConvAxis& axis, int phase) {
  if (axis.is_ordinary) return {axis.kernel, 0, 1, axis.padding, -axis.dilation, axis.stride};
  if (axis.dilation == 1) {  // spares a kernel all divisions but one
    const int count = (axis.kernel - phase + axis.stride - 1) / axis.stride;
    return {count, count > 0 ? phase : 0, axis.stride, 0, 1, 1};
  }
  int divisor = axis.stride;
  for (int rest = axis.dilation; rest != 0;) {
    const int remainder = divisor % rest;
    divisor = rest;
    rest = remainder;
  }
  const int kernel_step = axis.stride / divisor, input_step = axis.dilation / divisor;
  for (int first = 0; first < axis.kernel && first < kernel_step; ++first) {
    if (first * axis.dilation % axis.stride != phase) continue;
    return {ceil_div(axis.kernel - first, kernel_step), first,      kernel_step,
            first * axis.dilation / axis.stride,        input_step, 1};
  }
  return {0, 0, kernel_step, 0, input_step, 1};
}

// The tap of `phase` that looks `shift` inputs back, or -1.
FUSEWRIGHT_HOST_DEVICE inline int tap_at_shift(const ConvAxis& axis, int phase, int shift) {
  const int distance = phase + shift * axis.stride, tap = distance / axis.dilation;
  return tap * axis.dilation == distance && tap < axis.kernel ? tap : -1;
}

// The furthest that any tap looks back.
FUSEWRIGHT_HOST_DEVICE inline int reach_of(const ConvAxis& axis) {
  return (axis.kernel - 1) * axis.dilation / axis.stride;
}

struct StepRange {
  int first;
  int count;
};

// The steps at which any of the `phases` phases from `phase` on lands inside the output.
FUSEWRIGHT_HOST_DEVICE inline StepRange steps_of_phases(const ConvAxis& axis, int phase, int phases) {
  if (axis.is_ordinary) return {0, axis.output};
  const int first = (axis.padding - (phase + phases - 1) + axis.stride - 1) / axis.stride;
  const int end = (axis.output + axis.padding - phase + axis.stride - 1) / axis.stride;
  return {first, end - first};
}

FUSEWRIGHT_HOST_DEVICE inline int output_position(const ConvAxis& axis, int phase, int step) {
  return step * axis.phases() + phase - axis.output_shift();
}

FUSEWRIGHT_HOST_DEVICE inline bool is_inside(int position, int extent) {
  return static_cast<unsigned>(position) < static_cast<unsigned>(extent);
}

}  // namespace fusewright
