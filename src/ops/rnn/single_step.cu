// One step of an LSTM or a GRU on a small batch: both products and the cell, in plain float32.
//
// A block has one unit of eight samples. Half of its warps multiply the input by that unit's row of each
// gate, and the others the state, with lanes along K. After one barrier, a thread finishes each sample.
#include "block/reduce.cuh"
#include "ops/rnn/formulas.cuh"
#include "ops/rnn/layer.h"

namespace fusewright {
namespace {

constexpr int kWarpsOfProduct = 2, kSamples = kSingleStepSamples;

// Of a tensor whose last two axes are its rows and K.
template <class T>
__device__ __forceinline__ void load_row(float (&values)[kVectorWidth<T>], const Tensor& matrix, int64_t row,
                                         int64_t k) {
  const int64_t stride = matrix.strides[matrix.rank - 1], count = matrix.sizes[matrix.rank - 1] - k;
  const auto* source =
      static_cast<const BitsOf<T>*>(matrix.data) + row * matrix.strides[matrix.rank - 2] + k * stride;
  const Chunk chunk = stride == 1 && count >= kVectorWidth<T> && is_aligned(source, 16)
                          ? *reinterpret_cast<const Chunk*>(source)
                          : gather(source, stride, min(count, int64_t{kVectorWidth<T>}));
  reinterpret_cast<const Vector<T, kVectorWidth<T>>&>(chunk).to_floats(values);
}

// Lane `gate * kSamples + sample` gets its warp's part of that sum.
template <class T, int kGates>
__device__ __forceinline__ float multiply(const Tensor& rows, const Tensor& weight, int unit, int width,
                                          int first, int samples) {
  constexpr int kWidth = kVectorWidth<T>, kLanes = kWarpsOfProduct * kWarpSize;
  float sums[kWarpSize] = {};
  for (int64_t k = threadIdx.x % kLanes * kWidth; k < weight.sizes[1]; k += kLanes * kWidth) {
    float weights[kGates][kWidth], values[kWidth] = {};
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) load_row<T>(weights[gate], weight, gate * width + unit, k);
#pragma unroll
    for (int sample = 0; sample < kSamples; ++sample) {
      if (sample >= samples) break;
      if (rows.data) load_row<T>(values, rows, first + sample, k);
#pragma unroll
      for (int i = 0; i < kGates * kWidth; ++i) {
        float& sum = sums[i % kGates * kSamples + sample];
        sum = fmaf(weights[i % kGates][i / kGates], values[i / kGates], sum);
      }
    }
  }
  return warp_sum_each(sums);
}

template <class T, RnnKind kKind>
__global__ void __launch_bounds__(2 * kWarpsOfProduct * kWarpSize)
    single_step_kernel(const __grid_constant__ RnnArgs layer) {
  constexpr CellShape kShape = shape_of(kKind);
  __shared__ float parts[2 * kWarpsOfProduct][kWarpSize];
  const RnnWeights& weights = layer.forward;
  const int width = layer.output.sizes[2], unit = blockIdx.x % width, first = blockIdx.x / width * kSamples;
  const int sample = threadIdx.x, samples = clamp_to(layer.input.sizes[1] - first, kSamples);
  const bool recurs = warp_index() >= kWarpsOfProduct;
  wait_for_previous_kernel();
  parts[warp_index()][lane_index()] =
      multiply<T, kShape.gates>(recurs ? layer.hidden : layer.input,
                                recurs ? weights.weight_hh : weights.weight_ih, unit, width, first, samples);
  __syncthreads();
  if (sample >= samples) return;

  const auto at = [&](const Tensor& tensor, int value) {
    return static_cast<T*>(tensor.data) + (tensor.rank == 3) * (first + sample) * tensor.strides[1] +
           (value * width + unit) * tensor.strides[tensor.rank - 1];
  };
  const auto read = [&](const Tensor& tensor, int value = 0) -> float {
    return tensor.data ? *at(tensor, value) : T(0.0f);
  };
  const auto write = [&](const Tensor& tensor, float result, int value = 0) {
    if (tensor.data) *at(tensor, value) = result;
  };
  GateSums gates[kShape.gates];
#pragma unroll
  for (int gate = 0; gate < kShape.gates; ++gate) {
    const int lane = gate * kSamples + sample;
    gates[gate] = {parts[2][lane] + parts[3][lane],
                   parts[0][lane] + parts[1][lane] + read(weights.bias_ih, gate),
                   read(weights.bias_hh, gate)};
  }
  float states[] = {read(layer.hidden), read(layer.cell_state)}, saved[kShape.saved];
  dispatch_formula<kKind, kIsFloat<T>>(true, [&](auto formula) { formula.forward(gates, states, saved); });
  write(layer.output, states[0]), write(layer.last_hidden, states[0]),
      write(layer.last_cell_state, states[1]);
#pragma unroll
  for (int value = 0; value < kShape.saved; ++value) write(layer.saved, saved[value], value);
}

}  // namespace

void launch_single_step(const RnnArgs& layer, const Execution& execution) {
  const LaunchShape shape{layer.output.sizes[2] * ceil_div(layer.input.sizes[1], kSamples),
                          2 * kWarpsOfProduct * kWarpSize};
  dispatch_type(layer.input.dtype, [&]<class T>() {
    dispatch_among<RnnKind::kLstm, RnnKind::kGru>(
        layer.kind, [&]<RnnKind kKind>() { launch<single_step_kernel<T, kKind>>(execution, shape, layer); });
  });
}

}  // namespace fusewright
