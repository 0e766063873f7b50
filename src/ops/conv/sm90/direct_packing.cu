// Packs the weights of the direct convolution (direct.h).
//
// A block writes one row of taps of one stage, and a thread one chunk of each part. Barriers tell whether any
// value is not finite, and whether all are faint.
#include "ops/conv/sm90/direct.cuh"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

template <class Bits>
__global__ void __launch_bounds__(kDirectTaps * 2 * 128)
    direct_packing_kernel(const __grid_constant__ ConvProblem problem,
                          const __grid_constant__ DirectPlan plan, DirectScratch scratch) {
  constexpr int kWidth = kVectorWidth<Bits>;
  uint32_t group = blockIdx.x, column = threadIdx.x;
  const int y = peel(group, plan.taps_y), stage = peel(group, plan.channel_stages),
            z = peel(group, problem.z.kernel), x = peel(column, kDirectTaps), half = peel(column, 2);
  const int out_channel = peel(group, plan.channel_tiles) * plan.columns + column;
  const auto turned = [](int tap, const ConvAxis& axis) {
    return axis.is_ordinary ? tap : axis.kernel - 1 - tap;
  };
  const ImageStrides& strides = problem.weight_strides;
  const Bits* source = static_cast<const Bits*>(problem.weight) + group * problem.weight_group_stride +
                       out_channel * strides.channel +
                       strides.offset(turned(z, problem.z), turned(y, problem.y), turned(x, problem.x));
  wait_for_previous_kernel();

  Vector<Bits, kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int channel = stage * 2 * kWidth + channel_in_stage<Bits>(half, i);
    values.elements[i] = channel < problem.in_channels && out_channel < problem.out_channels
                             ? source[channel * strides.outer]
                             : Bits{0};
  }
  Chunk high = reinterpret_cast<const Chunk&>(values), low;
  const bool is_non_finite = __syncthreads_or(has_non_finite(high, problem.dtype));
  if (threadIdx.x == 0) scratch.is_non_finite[blockIdx.x] = is_non_finite;

  Chunk *row = reinterpret_cast<Chunk*>(scratch.weights + int64_t{blockIdx.x} * plan.row_bytes()),
        *target = row + (x * plan.parts * 2 + half) * plan.columns + column;
  if constexpr (sizeof(Bits) == 4) {
    bool shows = plan.parts == 1;
    for (const uint32_t word : high.elements) shows |= !(fabsf(__uint_as_float(word)) < kFaint);
    const float lift = __syncthreads_or(shows) ? 1.0f : kFaintLift;
    if (plan.parts == 2 && threadIdx.x == 0) row[2 * blockDim.x] = {__float_as_uint(1 / lift)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const sm80::Parts parts = split_any_lifting_low(__uint_as_float(high.elements[i]) * lift);
      high.elements[i] = plan.parts == 2 ? parts.high : sm80::round_to_tf32(high.elements[i]);
      low.elements[i] = parts.low;
    }
    if (plan.parts == 2) target[2 * plan.columns] = low;
  }
  *target = high;
}

}  // namespace

void launch_direct_packing(const ConvProblem& problem, const DirectPlan& plan, const DirectScratch& scratch,
                           const Execution& execution) {
  dispatch_type(problem.dtype, [&]<class T>() {
    launch<direct_packing_kernel<BitsOf<T>>>(
        execution, {plan.rows_of_weights, dim3(kDirectTaps * 2 * plan.columns)}, problem, plan, scratch);
  });
}

}  // namespace fusewright::sm90
