// Where a cell (cells.cuh) is in time and in its layer, and its way through a tensor.
#pragma once

#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/vector.cuh"
#include "ops/rnn/recurrence.h"

namespace fusewright {

struct alignas(16) TimeStep {
  int64_t step;  // or its first row, if packed
  int is_active;
};

// Which units a thread has.
template <int kUnits, bool kRegular>
struct CellPlace {
  __device__ __forceinline__ CellPlace(const Recurrence& recurrence, const Direction& direction, int sample,
                                       int unit)
      : direction(direction),
        first_rows(recurrence.first_rows),
        steps(recurrence.steps),
        width(recurrence.width),
        descends(direction.descends),
        is_tanh(recurrence.nonlinearity == Activation::kTanh),
        sample(sample),
        unit(unit),
        count(kRegular ? kUnits : min(recurrence.width - unit, kUnits)) {}

  // Of the `index`-th step in the direction's order, which need not exist.
  __device__ __forceinline__ TimeStep time_step(uint32_t index) const {
    const int step = descends ? steps - 1 - index : index;
    if (kRegular || !first_rows || index >= steps) return {step, index < steps};
    return {first_rows[step], first_rows[step] + sample < first_rows[step + 1]};
  }

  // The same place, but nothing that follows from it is kept in registers from turn to turn.
  __device__ __forceinline__ CellPlace anew() const {
    CellPlace place = *this;
    place.sample = fresh(sample), place.width = fresh(width), place.count = fresh(count);
    return place;
  }

  const Direction& direction;
  const int64_t* first_rows;
  uint32_t steps;
  int width;
  bool descends;
  bool is_tanh;
  int sample;
  int unit;
  int count;
};

// A thread's units of some States, with kValues for each. A turn is all latency, so what can be is worked out
// ahead.
template <class T, int kValues, int kUnits, bool kRegular>
class Track {
 public:
  using Whole = Vector<T, kUnits>;
  using Values = float[kValues][kUnits];

  __device__ __forceinline__ Track(const States& states, const CellPlace<kUnits, kRegular>& place)
      : first_(static_cast<T*>(states.data) + place.sample * states.sample_stride +
               place.unit * states.unit_stride),
        step_stride_(states.step_stride),
        unit_stride_(states.unit_stride),
        width_(place.width),
        count_(states.data ? place.count : 0),
        is_whole_(count_ == kUnits && unit_stride_ == 1 && is_aligned(first_, sizeof(Whole)) &&
                  (step_stride_ | (kValues > 1) * width_) % kUnits == 0) {}

  __device__ __forceinline__ bool exists() const { return count_ > 0; }

  // What is left out is zeros.
  __device__ __forceinline__ void fetch(Whole (&targets)[kValues], int64_t step) const {
    const T* source = first_ + step * step_stride_;
    if (kRegular || (kValues == 1 ? exists() : is_whole_)) {
#pragma unroll
      for (int value = 0; value < kValues; ++value)
        sm80::copy_async(targets + value, reinterpret_cast<const Whole*>(source + value * width_));
    } else {
#pragma unroll
      for (int i = 0; i < kValues * kUnits; ++i) {
        T& target = targets[i / kUnits].elements[i % kUnits];
        kValues > 1 && i % kUnits < count_ ? sm80::copy_async(&target, source + offset_of(i))
                                           : void(target = 0.0f);
      }
    }
  }

  __device__ __forceinline__ void store(const Values& values, int64_t step) const {
    T* target = first_ + step * step_stride_;
    if (!kRegular && !is_whole_) return scatter(values, target);
#pragma unroll
    for (int value = 0; value < kValues; ++value)
      Whole::from_floats(values[value]).store_global(target + value * width_);
  }

  // These two are for States without steps, which need not be regular.
  __device__ __forceinline__ void load(Values& values) const {
#pragma unroll
    for (int i = 0; i < kValues * kUnits; ++i)
      values[i / kUnits][i % kUnits] = i % kUnits < count_ ? static_cast<float>(first_[offset_of(i)]) : 0.0f;
  }

  __device__ __forceinline__ void store(const Values& values) const { scatter(values, first_); }

 private:
  __device__ __forceinline__ int64_t offset_of(int i) const {
    return (i / kUnits * width_ + i % kUnits) * unit_stride_;
  }

  __device__ __forceinline__ void scatter(const Values& values, T* target) const {
#pragma unroll
    for (int i = 0; i < kValues * kUnits; ++i) {
      if (i % kUnits < count_) target[offset_of(i)] = static_cast<T>(values[i / kUnits][i % kUnits]);
    }
  }

  T* first_;
  int64_t step_stride_;
  int64_t unit_stride_;
  int width_;
  int count_;
  bool is_whole_;
};

}  // namespace fusewright
