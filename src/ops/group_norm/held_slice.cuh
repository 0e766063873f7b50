// A block's slice of the tensor, held in shared memory while it is measured and normalised.
#pragma once

#include "ops/group_norm/walk.cuh"

namespace fusewright {

// The moments of `steps` vectors that lie `stride` apart: of all their values, or of each position.
// The first value is pivot enough for a 16-bit result. For float32, a second round starts from the mean.
template <class T, int kWidth, int kSeparate>
__device__ __forceinline__ void measure(const Vector<T, kWidth>* first, int stride, int steps, DType result,
                                        Moments (&moments)[kSeparate]) {
  const float count = static_cast<float>(steps * (kWidth / kSeparate));
  RunningMoments running[kSeparate];
#pragma unroll
  for (int i = 0; i < kSeparate && steps > 0; ++i) running[i].pivot = static_cast<float>(first->elements[i]);
#pragma unroll 1
  for (bool is_last = result != DType::kFloat32; steps > 0; is_last = true) {
#pragma unroll(sizeof(T) * kWidth >= 8 ? 2 : 4)
    for (int step = 0; step < steps; ++step) {
      float values[kWidth];
      Vector<T, kWidth>{first[step * stride]}.to_floats(values);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) running[i % kSeparate].add(values[i]);
    }
    if (is_last) break;
#pragma unroll
    for (RunningMoments& sums : running) sums = {fmaf(sums.sum, fast_reciprocal(count), sums.pivot)};
  }
#pragma unroll
  for (int i = 0; i < kSeparate; ++i) moments[i] = running[i].finish(count);
}

// One thread's share: step s of its walk lies at vector `threadIdx.x + s * stride`.
template <class T, int kWidth>
class HeldSlice {
  using Row = Vector<T, kWidth>;
  static constexpr int kUnroll = kWidth == 1 ? 4 : 1;

 public:
  // Starts all the copies.
  __device__ __forceinline__ HeldSlice(const GroupNormProblem& problem, const Walk& walk, char* memory,
                                       int stride, bool passes_through_l2)
      : problem_(problem),
        walk_(walk),
        own_(reinterpret_cast<Row*>(memory) + threadIdx.x),
        stride_(stride),
        passes_through_l2_(sizeof(Row) == 16 && passes_through_l2) {
    const T* source = static_cast<const T*>(problem.input) + walk.offset;
    const auto copy_each = [&](auto copy) {
#pragma unroll(sizeof(Row) == 2 ? 8 : 2)
      for (int step = 0; step < walk.steps; ++step, source += walk.stride)
        copy(own_ + step * stride, reinterpret_cast<const Row*>(source));
    };
    passes_through_l2_ ? copy_each([](Row* to, const Row* from) { sm80::copy_async_16_last_use(to, from); })
                       : copy_each([](Row* to, const Row* from) { sm80::copy_async(to, from); });
    sm80::commit_copies();
  }

  // Also applies the pre-activation, which is rounded to T as it would be by an operation of its own.
  __device__ __forceinline__ void wait() const {
    sm80::wait_for_copies<0>();
    if (problem_.pre_activation == Activation::kNone) return;
    transform(
        problem_.pre_activation, [](float (&)[kWidth], int) {},
        [&](const float (&values)[kWidth], int step) { own_[step * stride_] = Row::from_floats(values); });
  }

  __device__ __forceinline__ Moments moments() const {
    Moments own[1];
    measure(own_, stride_, walk_.steps, problem_.output_dtype, own);
    return own[0];
  }

  // `map(values, step)` normalises one vector in place.
  template <class Map>
  __device__ __forceinline__ void write(Map map) const {
    const bool is_wide = kIsFloat<T> || problem_.output_dtype == DType::kFloat32;
    const int bytes = is_wide ? sizeof(float) : sizeof(T), step_bytes = walk_.stride * bytes;
    char* target = static_cast<char*>(problem_.output) + walk_.offset * bytes;
    transform(problem_.activation, map, [&](const float (&values)[kWidth], int) {
      if (!kIsFloat<T> && is_wide) {
        Vector<float, kWidth>::from_floats(values).store_global(reinterpret_cast<float*>(target));
      } else if (const Row row = Row::from_floats(values); passes_through_l2_) {
        __stcs(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4&>(row));
      } else {
        row.store_global(reinterpret_cast<T*>(target));
      }
      target += step_bytes;
    });
  }

 private:
  template <class Before, class After>
  __device__ __forceinline__ void transform(ActivationFunction activation, Before before, After after) const {
    dispatch_activation<kIsFloat<T>>(activation, [&](auto function) {
#pragma unroll(kUnroll)
      for (int step = 0; step < walk_.steps; ++step) {
        float values[kWidth];
        Row{own_[step * stride_]}.to_floats(values);
        before(values, step);
#pragma unroll
        for (float& value : values) value = function.value(value);
        after(values, step);
      }
    });
  }

  const GroupNormProblem& problem_;
  Walk walk_;
  Row* own_;
  int stride_;
  bool passes_through_l2_;
};

}  // namespace fusewright
