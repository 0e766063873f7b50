// Reads lines of "input output kernel stride padding dilation". For each, prints one line of the triples
// "output input tap" that the phases visit.
#include <cstdio>

#include "math/conv_phases.h"

int main() {
  using namespace fusewright;
  ConvAxis axis;
  while (std::scanf("%d %d %d %d %d %d", &axis.input, &axis.output, &axis.kernel, &axis.stride, &axis.padding,
                    &axis.dilation) == 6) {
    for (int phase = 0; phase < axis.stride; ++phase) {
      const PhaseTaps taps = taps_of_phase(axis, phase);
      const StepRange steps = steps_of_phases(axis, phase, 1);
      for (int step = steps.first; step < steps.first + steps.count; ++step) {
        for (int tap = 0; tap < taps.count; ++tap) {
          const int input = taps.input_position(step, tap);
          if (!is_inside(input, axis.input)) continue;
          std::printf("%d %d %d ", output_position(axis, phase, step), input, taps.kernel_position(tap));
        }
      }
    }
    std::printf("\n");
  }
}
