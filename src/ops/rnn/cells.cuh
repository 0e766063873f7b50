// The cells of recurrence.h. A cell lives in one thread, for kCellUnits units of one sample, and has:
//
//   kLag       the turn at which it meets the first step
//   carried    what it keeps from turn to turn
//   Inputs     what it needs for a step, which `fetch` copies to shared memory by cp.async
//   start      before the first turn
//   advance    turns the sums into the state that is multiplied next
//   write      stores that turn's results, once the state is on its way
//   finish     after the last turn
//
// A sample of a packed sequence sits out the steps past its length. A turn is one warp's chain of dependent
// instructions, so cells also come in a form without checks, for a Recurrence that `is_regular`.
#pragma once

#include "block/sm80/instructions.cuh"
#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/rnn/recurrence.h"

namespace fusewright {

using Units = float[kCellUnits];

// Where in time a cell is.
struct alignas(16) TimeStep {
  int64_t step;  // or its first row, if packed
  int is_active;
};

// Which units a thread has.
template <bool kRegular>
struct CellPlace {
  __device__ __forceinline__ CellPlace(const Recurrence& recurrence, const Direction& direction, int sample,
                                       int unit)
      : direction(direction),
        first_rows(recurrence.first_rows),
        steps(recurrence.steps),
        descends(direction.descends),
        is_tanh(recurrence.nonlinearity == Activation::kTanh),
        sample(sample),
        unit(unit),
        count(kRegular ? kCellUnits : min(recurrence.width - unit, kCellUnits)) {}

  // Of the `index`-th step in the direction's order, which need not exist.
  __device__ __forceinline__ TimeStep time_step(uint32_t index) const {
    const int step = descends ? steps - 1 - index : index;
    if (kRegular || !first_rows || index >= steps) return {step, index < steps};
    return {first_rows[step], first_rows[step] + sample < first_rows[step + 1]};
  }

  const Direction& direction;
  const int64_t* first_rows;
  uint32_t steps;
  bool descends;
  bool is_tanh;
  int sample;
  int unit;
  int count;
};

// A thread's units of some States. A turn is all latency, so what can be is worked out ahead.
template <class T, bool kRegular>
class Track {
  using Whole = Vector<T, kCellUnits>;

 public:
  __device__ __forceinline__ Track(const States& states, const CellPlace<kRegular>& place)
      : first_(static_cast<T*>(states.data) + place.sample * states.sample_stride +
               place.unit * states.unit_stride),
        step_stride_(states.step_stride),
        unit_stride_(states.unit_stride),
        count_(states.data ? place.count : 0),
        is_whole_(count_ == kCellUnits && unit_stride_ == 1 && is_aligned(first_, sizeof(Whole)) &&
                  step_stride_ % kCellUnits == 0) {}

  // What is left out is zeros.
  __device__ __forceinline__ void fetch(Whole& target, int64_t step) const {
    kRegular || count_ > 0
        ? sm80::copy_async(&target, reinterpret_cast<const Whole*>(first_ + step * step_stride_))
        : void(target = {});
  }

  __device__ __forceinline__ void load(Units& values) const {
#pragma unroll
    for (int i = 0; i < kCellUnits; ++i)
      values[i] = i < count_ ? static_cast<float>(first_[i * unit_stride_]) : 0.0f;
  }

  __device__ __forceinline__ void store(const Units& values, int64_t step) const {
    T* target = first_ + step * step_stride_;
    kRegular || is_whole_ ? Whole::from_floats(values).store_global(target) : store(values, target);
  }

  __device__ __forceinline__ void store(const Units& values) const { store(values, first_); }

 private:
  __device__ __forceinline__ void store(const Units& values, T* target) const {
#pragma unroll
    for (int i = 0; i < kCellUnits; ++i) {
      if (i < count_) target[i * unit_stride_] = static_cast<T>(values[i]);
    }
  }

  T* first_;
  int64_t step_stride_;
  int64_t unit_stride_;
  int count_;
  bool is_whole_;
};

template <class T>
__device__ __forceinline__ float tanh_of_state(float x) {
  return kIsFloat<T> ? Tanh::value(x) : fast_tanh(x);
}

// state = nonlinearity(sums + projected + bias)
template <class T, bool kRegular>
struct ElmanCell {
  static constexpr int kLag = 1;

  struct Inputs {
    Vector<float, kCellUnits> projected;
  };

  __device__ __forceinline__ void fetch(Inputs& inputs, int64_t step) const {
    projected.fetch(inputs.projected, step);
  }

  __device__ __forceinline__ void start() {
    const Direction& direction = place.direction;
    Track<T, kRegular>(direction.first_state, place).load(carried);
    Track<T, kRegular>({const_cast<void*>(direction.bias.data), 0, 0, direction.bias.stride}, place)
        .load(bias);
  }

  __device__ __forceinline__ void advance(Units& values, const Inputs& inputs, const TimeStep& now,
                                          const TimeStep&) {
    const auto apply = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kCellUnits; ++i)
        carried[i] = function(values[i] + (inputs.projected.elements[i] + bias[i]));
    };
    const auto tanh = [](float x) { return tanh_of_state<T>(x); };
    if (now.is_active) place.is_tanh ? apply(tanh) : apply([](float x) { return Relu::value(x); });
#pragma unroll
    for (int i = 0; i < kCellUnits; ++i) values[i] = carried[i];
  }

  __device__ __forceinline__ void write(const Units& state, const Inputs&, const TimeStep& now,
                                        const TimeStep&) const {
    if (now.is_active) states.store(state, now.step);
  }

  __device__ __forceinline__ void finish() const {
    Track<T, kRegular>(place.direction.last_state, place).store(carried);
  }

  CellPlace<kRegular> place;
  Track<float, kRegular> projected{place.direction.projected, place};
  Track<T, kRegular> states{place.direction.states, place};
  Units carried;
  Units bias;
};

// Its gradient. What is carried is the gradient of a state, and what is multiplied that of a step's sums.
template <class T, bool kRegular>
struct ElmanGradientCell {
  static constexpr int kLag = 0;

  struct Inputs {
    Vector<T, kCellUnits> state;
    Vector<T, kCellUnits> grad;
  };

  __device__ __forceinline__ void fetch(Inputs& inputs, int64_t step) const {
    states.fetch(inputs.state, step), grad_states.fetch(inputs.grad, step);
  }

  __device__ __forceinline__ void start() {
    Track<T, kRegular>(place.direction.grad_last_state, place).load(carried);
  }

  __device__ __forceinline__ void advance(Units& values, const Inputs& inputs, const TimeStep& now,
                                          const TimeStep& before) {
    Units state, grad;
    inputs.state.to_floats(state), inputs.grad.to_floats(grad);

#pragma unroll
    for (int i = 0; i < kCellUnits; ++i) {
      if (before.is_active) carried[i] = values[i];
      grad[i] += carried[i];
      const float through = place.is_tanh ? times_slope(Tanh{}, grad[i], state[i], true)
                                          : times_slope(Relu{}, grad[i], state[i], true);
      values[i] = now.is_active ? through : 0.0f;
    }
  }

  __device__ __forceinline__ void write(const Units& grad, const Inputs& inputs, const TimeStep& now,
                                        const TimeStep& before) const {
    if (now.is_active) grad_projected.store(grad, now.step);
    if (!before.is_active) return;
    Units previous;
    now.is_active ? inputs.state.to_floats(previous)
                  : Track<T, kRegular>(place.direction.first_state, place).load(previous);
    previous_states.store(previous, before.step);
  }

  __device__ __forceinline__ void finish() const {
    Track<T, kRegular>(place.direction.grad_first_state, place).store(carried);
  }

  CellPlace<kRegular> place;
  Track<T, kRegular> states{place.direction.states, place};
  Track<T, kRegular> grad_states{place.direction.grad_states, place};
  Track<T, kRegular> grad_projected{place.direction.grad_projected, place};
  Track<T, kRegular> previous_states{place.direction.previous_states, place};
  Units carried;
};

template <bool kBackward, class T, bool kRegular>
using CellOf = std::conditional_t<kBackward, ElmanGradientCell<T, kRegular>, ElmanCell<T, kRegular>>;

}  // namespace fusewright
