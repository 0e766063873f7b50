// What the two layouts' kernels share.
#pragma once

#include "block/reduce.cuh"
#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/group_norm/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {

// Normalises one channel of one sample. Subtracting first keeps a large mean from cancelling the result.
struct ChannelMap {
  float mean;
  float scale;
  float shift;

  __device__ __forceinline__ float operator()(float value) const { return fmaf(value - mean, scale, shift); }
};

class GroupStatistics {
 public:
  __device__ __forceinline__ GroupStatistics(const Moments& moments, float eps)
      : mean_(moments.mean_high + moments.mean_low),
        mean_rest_(moments.mean_low - (mean_ - moments.mean_high)),
        inverse_deviation_(rsqrtf(moments.variance() + eps)) {}

  template <class T>
  __device__ __forceinline__ ChannelMap map_of(const GroupNormProblem& problem, int64_t channel) const {
    const float scale = inverse_deviation_ * load_channel<T>(problem.weight, channel, 1.0f);
    return {mean_, scale, fmaf(-mean_rest_, scale, load_channel<T>(problem.bias, channel, 0.0f))};
  }

 private:
  float mean_;
  float mean_rest_;
  float inverse_deviation_;
};

// kNormLoadsInFlight vectors of the input, `stride` apart, after the pre-activation. Only the first `count`
// are read; the others are zeros.
template <class T, int kWidth>
struct InputBatch {
  float values[kNormLoadsInFlight * kWidth];

  __device__ __forceinline__ InputBatch(const GroupNormProblem& problem, int64_t offset, int64_t stride,
                                        int count) {
    const T* source = static_cast<const T*>(problem.input) + offset;
    Vector<T, kWidth> loaded[kNormLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kNormLoadsInFlight; ++i) {
      if (i < count) loaded[i] = Vector<T, kWidth>::load(source + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kNormLoadsInFlight; ++i) loaded[i].to_floats(values + i * kWidth);
    apply_activation<kIsFloat<T>>(problem.pre_activation, values);
  }

  // Applies the activation and writes the vectors to the same places of the output.
  __device__ __forceinline__ void store(const GroupNormProblem& problem, int64_t offset, int64_t stride,
                                        int count) {
    apply_activation<kIsFloat<T>>(problem.activation, values);
    const auto store_as = [&]<class Out>(Out* output) {
#pragma unroll
      for (int i = 0; i < kNormLoadsInFlight; ++i) {
        if (i < count)
          Vector<Out, kWidth>::from_floats(values + i * kWidth).store(output + offset + i * stride);
      }
    };
    if (kIsFloat<T> || problem.output_dtype == DType::kFloat32) {
      store_as(static_cast<float*>(problem.output));
    } else {
      store_as(static_cast<T*>(problem.output));
    }
  }
};

// Calls `body.template operator()<T, kWidth>()`.
template <class Body>
void dispatch_loads(const GroupNormProblem& problem, const GroupNormPlan& plan, Body body) {
  dispatch_type(problem.input_dtype, [&]<class T>() {
    plan.width > 1 ? body.template operator()<T, kVectorWidth<T>>() : body.template operator()<T, 1>();
  });
}

}  // namespace fusewright
