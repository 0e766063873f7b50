// A forward Elman recurrence (recurrence.h) of at most 160 units that is not packed, in plain float32.
//
// Passing sums from multipliers to cells would take longer than so small a product. So a block takes one
// sample and direction, and a pair of lanes one unit, with the weight in their registers. In wide layers four
// pairs pool their rows, so that each lane reads a quarter as much of the state. That lies in shared memory
// twice, for even and for odd steps, and one barrier ends each step. Each thread fetches its own projected
// inputs a stretch of steps ahead.
#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "ops/rnn/formulas.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kStretch = 16;

template <int kWidth>
struct Shared {
  Vector<float, 4> states[2][kWidth / 4];
  float projected[2 * kStretch][kWidth];
};

template <class T, int kWidth>
__global__ void __launch_bounds__(2 * kWidth, kWidth <= 128 ? 2 : 1)
    narrow_rnn_kernel(const __grid_constant__ Recurrence recurrence) {
  constexpr int kRows = kWidth <= 64 ? 1 : 4, kLanes = 2 * kRows;  // of a pool, whose lanes take turns
  constexpr int kQuads = kWidth / (4 * kLanes);
  extern __shared__ __align__(16) char memory[];
  auto& states = reinterpret_cast<Shared<kWidth>*>(memory)->states;
  auto& projected = reinterpret_cast<Shared<kWidth>*>(memory)->projected;
  const int which = blockIdx.x >= recurrence.batch, sample = blockIdx.x - which * recurrence.batch;
  const Direction& direction = recurrence.directions[which];
  const int unit = threadIdx.x / 2, half = threadIdx.x % 2, steps = recurrence.steps;
  const bool exists = unit < recurrence.width, leads = exists && half == 0,
             is_tanh = recurrence.nonlinearity == Activation::kTanh;
  const auto offset_in = [&](const States& tensor) {
    return (direction.descends ? steps - 1 : 0) * tensor.step_stride + sample * tensor.sample_stride +
           unit * tensor.unit_stride;
  };
  const int64_t sign = direction.descends ? -1 : 1, input_step = sign * direction.projected.step_stride,
                output_step = sign * direction.states.step_stride;
  const float* input = static_cast<const float*>(direction.projected.data) + offset_in(direction.projected);
  T* output = static_cast<T*>(direction.states.data) + offset_in(direction.states);
  const auto fetch = [&](int first) {
#pragma unroll 4
    for (int step = first; step < min(first + kStretch, steps) && leads; ++step, input += input_step)
      sm80::copy_async(&projected[step % (2 * kStretch)][unit], input);
    sm80::commit_copies();
  };
  const auto publish = [&](int step, float value) {
    if (half == 0) states[step % 2][unit / 4].elements[unit % 4] = exists ? value : 0.0f;
    __syncthreads();
  };
  wait_for_previous_kernel();

  fetch(0);
  const T* first_state = static_cast<const T*>(direction.first_states[0].data);
  T state = exists && first_state ? first_state[offset_in(direction.first_states[0])] : T(0.0f);
  const float bias = exists ? load_channel<T>(direction.bias, unit, 0.0f) : 0.0f;
  // A lane's row r is that of unit `unit ^ r`, so each exchange hands over the upper half of its sums.
  float weights[kRows][kQuads][4];
  const int turn = threadIdx.x % kLanes;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const T* row = corner_of<T>(direction.weight, 0, unit ^ r, 4 * turn);
    const int count = (unit ^ r) < recurrence.width ? recurrence.width - 4 * turn : 0;
    if (direction.is_dense) {
#pragma unroll
      for (int quad = 0, k = 0; quad < kQuads; ++quad, k += 4 * kLanes)
        (k < count ? Vector<T, 4>::load(row + k) : Vector<T, 4>{}).to_floats(weights[r][quad]);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i, row += (i % 4 ? 1 : 4 * kLanes - 3) * direction.weight.k_stride)
        weights[r][i / 4][i % 4] = i / 4 * 4 * kLanes + i % 4 < count ? static_cast<float>(*row) : 0.0f;
    }
  }
  publish(0, static_cast<float>(state));

#pragma unroll 1
  for (int first = 0; first < steps; first += kStretch) {
    fetch(first + kStretch);
    sm80::wait_for_copies<1>();
#pragma unroll 1
    for (int step = first; step < min(first + kStretch, steps); ++step, output += output_step) {
      float chains[4] = {};
      const float own = leads ? projected[step % (2 * kStretch)][unit] + bias : 0.0f;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto values = states[step % 2][kLanes * quad + turn];
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i)
          chains[i % 4] =
              fmaf(weights[i % kRows][quad][i / kRows], values.elements[i / kRows], chains[i % 4]);
      }
#pragma unroll
      for (int kept = 2; kept > 0; kept /= 2) {
#pragma unroll
        for (int i = 0; i < kept; ++i)
          chains[i] += kRows == 1 ? chains[kept + i] : __shfl_xor_sync(kAllLanes, chains[kept + i], 2 * kept);
      }
      const float sum = chains[0] + own + __shfl_xor_sync(kAllLanes, chains[0], 1);
      state = static_cast<T>(is_tanh ? tanh_of_state<T>(sum) : Relu::value(sum));
      publish(step + 1, static_cast<float>(state));
      if (leads) *output = state;
    }
  }
  if (T* last = static_cast<T*>(direction.last_states[0].data); last && leads)
    last[offset_in(direction.last_states[0])] = state;
}

}  // namespace

void launch_narrow(const Recurrence& recurrence, const Execution& execution) {
  const int64_t blocks = int64_t{recurrence.batch} * recurrence.direction_count;
  dispatch_type(recurrence.dtype, [&]<class T>() {
    dispatch_among<32, 64, 128, kMostNarrowUnits>(narrow_units(recurrence), [&]<int kWidth>() {
      const int bytes =
          std::max<int>(sizeof(Shared<kWidth>), bytes_that_spread(blocks, 1, execution.device()));
      launch<narrow_rnn_kernel<T, kWidth>>(execution, {blocks, 2 * kWidth, bytes}, recurrence);
    });
  });
}

}  // namespace fusewright
