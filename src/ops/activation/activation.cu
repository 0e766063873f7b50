// output = activation(input)
//
// A thread takes a few vectors, a block's width apart, and issues all its loads before it computes. The
// first block also takes the elements after the last whole vector. Threads do not synchronise.
#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/activation/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;

template <int kWidth>
constexpr int kVectorsPerThread = kWidth > 1 ? 2 : 4;

struct Offsets {
  int64_t of[ElementwisePlan::kMaxTensors];
};

template <bool kFlat>
__device__ __forceinline__ Offsets offsets_of(const ElementwisePlan& plan, uint64_t vector) {
  Offsets offsets{};
  const auto add = [&](int axis, int64_t coordinate) {
#pragma unroll
    for (int i = 0; i < plan.kMaxTensors; ++i) offsets.of[i] += coordinate * plan.strides[i][axis];
  };
  int axis = 0;
  if constexpr (!kFlat) {
#pragma unroll 1
    for (; axis + 1 < plan.rank; ++axis) add(axis, peel(vector, plan.sizes[axis]));
  }
  add(axis, vector);
  return offsets;
}

template <class T, int kWidth, bool kFlat>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const __grid_constant__ ElementwisePlan plan, Activation activation, const T* input,
                      T* output) {
  constexpr int kVectors = kVectorsPerThread<kWidth>;
  const int64_t first = int64_t{blockIdx.x} * kThreads * kVectors + threadIdx.x;
  Offsets offsets[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) offsets[i] = offsets_of<kFlat>(plan, first + i * kThreads);
  wait_for_previous_kernel();

  Vector<T, kWidth> loaded[kVectors] = {};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (first + i * kThreads < plan.vectors) loaded[i] = Vector<T, kWidth>::load(input + offsets[i].of[1]);
  }
  dispatch_activation<kIsFloat<T>>(activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float values[kWidth];
      loaded[i].to_floats(values);
      for (float& value : values) value = function.value(value);
      if (first + i * kThreads < plan.vectors)
        Vector<T, kWidth>::from_floats(values).store(output + offsets[i].of[0]);
    }
    if (kFlat && kWidth > 1 && first < plan.tail) {
      const int64_t index = plan.vectors * kWidth + first;
      output[index] = static_cast<T>(function.value(static_cast<float>(input[index])));
    }
  });
}

}  // namespace

void launch_activation(const ActivationProblem& problem, const ElementwisePlan& plan,
                       const Execution& execution) {
  dispatch_type(problem.input.dtype, [&]<class T>() {
    dispatch_bool(plan.width > 1, [&]<bool kInVectors>() {
      dispatch_bool(plan.rank == 1, [&]<bool kFlat>() {
        constexpr int kWidth = kInVectors ? kVectorWidth<T> : 1;
        const int64_t blocks =
            std::max<int64_t>(ceil_div(plan.vectors, kThreads * kVectorsPerThread<kWidth>), 1);
        launch<activation_kernel<T, kWidth, kFlat>>(execution, {blocks, kThreads}, plan, problem.activation,
                                                    static_cast<const T*>(problem.input.data),
                                                    static_cast<T*>(problem.output.data));
      });
    });
  });
}

}  // namespace fusewright
