// output = activation(input) * up, and its gradients; `up` is optional. Or activation(input + factor *
// addend).
//
// A thread takes a few vectors, a block's width apart, and issues all its loads before it computes.
// The elements after the last whole vector go to one more thread. Threads do not synchronise.
#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/activation/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;

template <bool kGated, bool kBackward>
struct Formula {
  static constexpr int kResults = result_count(kGated, kBackward), kInputs = input_count(kGated, kBackward);

  template <class Function>
  __device__ __forceinline__ static void apply(Function function, const float (&in)[kInputs],
                                               float (&out)[kResults]) {
    if constexpr (kGated && kBackward) {
      out[0] = times_slope(function, in[2] * in[1], in[0]), out[1] = in[2] * function.value(in[0]);
    } else if constexpr (kGated) {
      out[0] = function.value(in[0]) * in[1];
    } else if constexpr (kBackward) {
      out[0] = times_slope(function, in[1], in[0]);
    } else {
      out[0] = function.value(in[0]);
    }
  }
};

struct WithAddend {
  static constexpr int kResults = 1, kInputs = 2;
  float factor;

  template <class Function>
  __device__ __forceinline__ void apply(Function function, const float (&in)[2], float (&out)[1]) const {
    out[0] = function.value(fmaf(factor, in[1], in[0]));
  }
};

// Where each tensor has its vector of a given index. With kAxes = 1 the index may pass 2^31.
template <class T, int kTensors, int kAxes>
struct Places {
  T* data[kTensors];
  int64_t strides[kAxes][kTensors];
  Divisor sizes[kAxes];
  int rank;
  int tail;
  int64_t vectors;

  __device__ __forceinline__ void find(int64_t vector, T* (&found)[kTensors]) const {
    const auto step = [&](int axis, int64_t coordinate) {
#pragma unroll
      for (int i = 0; i < kTensors; ++i) found[i] += coordinate * strides[axis][i];
    };
#pragma unroll
    for (int i = 0; i < kTensors; ++i) found[i] = data[i];
    if constexpr (kAxes == 1) return step(0, vector);
    uint32_t rest = vector;
#pragma unroll 1
    for (int axis = 0; axis < rank; ++axis) step(axis, peel(rest, sizes[axis]));
  }
};

template <int kWidth, class Formula>
constexpr int kVectorsPerThread = kWidth == 1             ? 4
                                  : Formula::kInputs == 1 ? 2
                                                          : 1;

template <class T, int kWidth, class Formula, class Places>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const __grid_constant__ Places places, ActivationFunction activation, Formula formula) {
  constexpr int kVectors = kVectorsPerThread<kWidth, Formula>, kResults = Formula::kResults,
                kInputs = Formula::kInputs;
  const int64_t first = int64_t{blockIdx.x} * kThreads * kVectors + threadIdx.x;
  T* found[kVectors][kResults + kInputs];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) places.find(first + i * kThreads, found[i]);
  const auto is_whole = [&](int i) { return first + i * kThreads < places.vectors; };
  const auto for_tail = [&](int i, auto visit) {
    if (first + i * kThreads != places.vectors) return;
#pragma unroll
    for (int element = 0; element < kWidth - 1; ++element) {
      if (element < places.tail) visit(element);
    }
  };
  wait_for_previous_kernel();

  Vector<T, kWidth> loaded[kVectors][kInputs] = {};
#pragma unroll
  for (int n = 0; n < kVectors * kInputs; ++n) {
    const int i = n / kInputs, input = n % kInputs;
    if (is_whole(i)) loaded[i][input] = Vector<T, kWidth>::load(found[i][kResults + input]);
  }
  if (places.tail) {
#pragma unroll
    for (int n = 0; n < kVectors * kInputs; ++n) {
      const int i = n / kInputs, input = n % kInputs;
      for_tail(
          i, [&](int element) { loaded[i][input].elements[element] = found[i][kResults + input][element]; });
    }
  }

  Vector<T, kWidth> results[kVectors][kResults];
  dispatch_activation<kIsFloat<T>>(activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float values[kResults][kWidth];
#pragma unroll
      for (int element = 0; element < kWidth; ++element) {
        float in[kInputs], out[kResults];
        for (int j = 0; j < kInputs; ++j) in[j] = static_cast<float>(loaded[i][j].elements[element]);
        formula.apply(function, in, out);
        for (int j = 0; j < kResults; ++j) values[j][element] = out[j];
      }
      for (int j = 0; j < kResults; ++j) {
        results[i][j] = Vector<T, kWidth>::from_floats(values[j]);
        if (is_whole(i)) results[i][j].store_global(found[i][j]);
      }
    }
  });
  if (places.tail) {
#pragma unroll
    for (int n = 0; n < kVectors * kResults; ++n) {
      const int i = n / kResults, result = n % kResults;
      for_tail(i, [&](int element) { found[i][result][element] = results[i][result].elements[element]; });
    }
  }
}

template <class T, int kWidth, int kAxes, class Formula>
void launch_as(Formula formula, const ActivationProblem& problem, const ElementwisePlan& plan,
               const Execution& execution) {
  constexpr int kTensors = Formula::kResults + Formula::kInputs;
  Places<T, kTensors, kAxes> places{.rank = plan.rank, .tail = plan.tail, .vectors = plan.vectors};
  for (int i = 0; i < kTensors; ++i) places.data[i] = static_cast<T*>(problem.tensors[i].data);
  for (int axis = 0; axis < std::min(plan.rank, kAxes); ++axis) {
    places.sizes[axis] = plan.sizes[axis];
    for (int i = 0; i < kTensors; ++i) places.strides[axis][i] = plan.strides[i][axis];
  }
  const int64_t blocks =
      ceil_div(plan.vectors + (plan.tail > 0), kThreads * kVectorsPerThread<kWidth, Formula>);
  launch<activation_kernel<T, kWidth, Formula, decltype(places)>>(execution, {blocks, kThreads}, places,
                                                                  problem.activation, formula);
}

template <class T, class Formula>
void launch_formula(Formula formula, const ActivationProblem& problem, const ElementwisePlan& plan,
                    const Execution& execution) {
  if (plan.width == 1) return launch_as<T, 1, kMaxRank>(formula, problem, plan, execution);
  if (!plan.is_flat()) return launch_as<T, kVectorWidth<T>, kMaxRank>(formula, problem, plan, execution);
  launch_as<T, kVectorWidth<T>, 1>(formula, problem, plan, execution);
}

}  // namespace

void launch_activation(const ActivationProblem& problem, const ElementwisePlan& plan,
                       const Execution& execution) {
  if (problem.addend_factor != 0)
    return launch_formula<float>(WithAddend{problem.addend_factor}, problem, plan, execution);
  dispatch_type(problem.tensors[0].dtype, [&]<class T>() {
    dispatch_bool(problem.is_gated, [&]<bool kGated>() {
      dispatch_bool(problem.is_backward, [&]<bool kBackward>() {
        launch_formula<T>(Formula<kGated, kBackward>{}, problem, plan, execution);
      });
    });
  });
}

}  // namespace fusewright
