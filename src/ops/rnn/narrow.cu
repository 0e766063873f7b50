// A forward Elman recurrence (recurrence.h) of at most 256 units that is not packed, in plain float32.
//
// Passing sums from multipliers to cells would take longer than so small a product. So a block or a cluster
// takes one sample and direction, and a few lanes one unit, with the weight in their registers. In wide
// layers four units pool their lanes, so that each reads a quarter as much of the state. That lies in shared
// memory twice, for even and for odd steps. One barrier ends each step or, in a cluster, the mail that each
// lane of a unit sends to one block. Each thread fetches its own projected inputs a stretch of steps ahead.
#include "block/cluster.cuh"
#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "ops/rnn/formulas.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kStretch = 16;

template <int kWidth, int kCluster>
struct Shared {
  Vector<float, 4> states[2][kWidth / 4];
  float projected[2 * kStretch][kWidth / kCluster];
  Mailbox mailboxes[2];
};

FUSEWRIGHT_HOST_DEVICE constexpr int lanes_of_unit(int cluster) { return cluster > 1 ? 4 : 2; }

template <class T, int kWidth, int kCluster>
__global__ void __launch_bounds__(kWidth / kCluster * lanes_of_unit(kCluster),
                                  kWidth / kCluster <= 128 ? 2 : 1)
    narrow_rnn_kernel(const __grid_constant__ Recurrence recurrence) {
  constexpr int kOfUnit = lanes_of_unit(kCluster), kRows = kWidth <= 64 ? 1 : 4;
  constexpr int kLanes = kOfUnit * kRows, kQuads = kWidth / (4 * kLanes);  // a pool's lanes take turns
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Shared<kWidth, kCluster>*>(memory);
  if (kCluster > 1) shared.mailboxes->open(sizeof(shared.states[0]), 2);
  const int which = blockIdx.x / kCluster >= recurrence.batch,
            sample = blockIdx.x / kCluster - which * recurrence.batch;
  const Direction& direction = recurrence.directions[which];
  const int in_block = threadIdx.x / kOfUnit, unit = blockIdx.x % kCluster * (kWidth / kCluster) + in_block,
            member = threadIdx.x % kOfUnit, steps = recurrence.steps;
  const bool exists = unit < recurrence.width, leads = exists && member == 0,
             is_tanh = recurrence.nonlinearity == Activation::kTanh,
             is_precise = kIsFloat<T> && recurrence.precision == Precision::kFloat32;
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
      sm80::copy_async(&shared.projected[step % (2 * kStretch)][in_block], input);
    sm80::commit_copies();
  };
  const auto publish = [&](int step, float value) {
    float* place = shared.states[step % 2][unit / 4].elements + unit % 4;
    if constexpr (kCluster > 1) {
      if (step < steps && member < kCluster)
        shared.mailboxes[step % 2].send(place, member, exists ? value : 0.0f);
    } else {
      if (member == 0) *place = exists ? value : 0.0f;
      __syncthreads();
    }
  };
  wait_for_previous_kernel();

  fetch(0);
  const T* first_state = static_cast<const T*>(direction.first_states[0].data);
  T state = exists && first_state ? first_state[offset_in(direction.first_states[0])] : T(0.0f);
  const float bias = exists ? load_channel<T>(direction.bias, unit, 0.0f) : 0.0f;
  // A lane's row r is that of unit `unit ^ r`, so it hands sum r to that unit's lane.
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
  if (kCluster > 1) shared.mailboxes->wait_until_all_are_open();
  publish(0, static_cast<float>(state));

#pragma unroll 1
  for (int first = 0; first < steps; first += kStretch) {
    fetch(first + kStretch);
    sm80::wait_for_copies<1>();
#pragma unroll 1
    for (int step = first; step < min(first + kStretch, steps); ++step, output += output_step) {
      float chains[4] = {};
      const float own = leads ? shared.projected[step % (2 * kStretch)][in_block] + bias : 0.0f;
      if (kCluster > 1) shared.mailboxes[step % 2].wait_for_delivery(step / 2);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto values = shared.states[step % 2][kLanes * quad + turn];
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i)
          chains[i % 4] =
              fmaf(weights[i % kRows][quad][i / kRows], values.elements[i / kRows], chains[i % 4]);
      }
      // Shuffles that do not wait for each other take hardly longer than one.
      const auto of_lane = [](float value, int distance) {
        return __shfl_xor_sync(kAllLanes, value, distance);
      };
      for (int r = 1; r < kRows; ++r) chains[r] = of_lane(chains[r], kOfUnit * r);
      const float share = (chains[0] + own + chains[1]) + (chains[2] + chains[3]);
      float sum = share + of_lane(share, 1);
      if (kOfUnit == 4) sum += of_lane(share, 2) + of_lane(share, 3);
      state = static_cast<T>(!is_tanh     ? Relu::value(sum)
                             : is_precise ? tanh_of_state<true>(sum)
                                          : tanh_of_state<false>(sum));
      publish(step + 1, static_cast<float>(state));
      if (kCluster > 1 && threadIdx.x == 0) shared.mailboxes[step % 2].expect(sizeof(shared.states[0]));
      if (leads) *output = state;
    }
  }
  if (T* last = static_cast<T*>(direction.last_states[0].data); last && leads)
    last[offset_in(direction.last_states[0])] = state;
}

}  // namespace

void launch_narrow(const Recurrence& recurrence, const NarrowPlan& plan, const Execution& execution) {
  const int64_t blocks = int64_t{recurrence.batch} * recurrence.direction_count * plan.cluster;
  dispatch_type(recurrence.dtype, [&]<class T>() {
    dispatch_among<32, 64, 128, kMostNarrowUnits, 192, 256>(plan.units, [&]<int kWidth>() {
      constexpr int kCluster = kWidth > kMostNarrowUnits ? kWidth / kNarrowShare : 1;
      const int bytes = std::max<int>(sizeof(Shared<kWidth, kCluster>),
                                      bytes_that_spread(blocks, kCluster, execution.device()));
      launch<narrow_rnn_kernel<T, kWidth, kCluster>>(
          execution, {blocks, kWidth / kCluster * lanes_of_unit(kCluster), bytes, kCluster}, recurrence);
    });
  });
}

}  // namespace fusewright
