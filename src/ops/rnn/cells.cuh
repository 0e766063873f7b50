// The cells of recurrence.h. A cell lives in one thread, for a few units of one sample, and has:
//
//   kLag       the turn at which it meets the first step
//   kSums      how many sums it takes for a unit, and `kSent` values it gives to be multiplied
//   carried    what it keeps from turn to turn
//   Inputs     what it needs for a step, which `fetch` copies to shared memory by cp.async
//   start      before the first turn
//   advance    turns the sums into a Turn, whose `sent` is multiplied next
//   write      stores that turn's results, once those are on their way
//   finish     after the last turn
//
// A sample of a packed sequence sits out the steps past its length. A turn is one warp's chain of dependent
// instructions, so cells also come in a form without checks, for a Recurrence that `is_regular`.
#pragma once

#include "ops/rnn/formulas.cuh"
#include "ops/rnn/track.cuh"

namespace fusewright {

template <RnnKind kKind, class T, bool kRegular>
struct CellBase {
  static constexpr int kGates = shape_of(kKind).gates, kStates = shape_of(kKind).states,
                       kUnits = shape_of(kKind).units;
  static constexpr bool kSaves = shape_of(kKind).saved > 0;
  static constexpr int kSaved = kSaves ? shape_of(kKind).saved : 1;  // no array may be empty

  template <int kValues, class Element = T>
  using TrackOf = Track<Element, kValues, kUnits, kRegular>;

  __device__ __forceinline__ void load_carried(const States* sources) {
#pragma unroll
    for (int state = 0; state < kStates; ++state) TrackOf<1>(sources[state], place).load(carried[state]);
  }

  __device__ __forceinline__ void store_carried(const States* targets) const {
#pragma unroll
    for (int state = 0; state < kStates; ++state) TrackOf<1>(targets[state], place).store(carried[state]);
  }

  CellPlace<kUnits, kRegular> place;
  TrackOf<1> states{place.direction.states, place};
  TrackOf<kSaved> saved{place.direction.saved, place};
  float carried[kStates][1][kUnits];
};

template <RnnKind kKind, class T, bool kRegular>
struct ForwardCell : CellBase<kKind, T, kRegular> {
  using Base = CellBase<kKind, T, kRegular>;
  using Base::carried, Base::kGates, Base::kSaved, Base::kStates, Base::kUnits, Base::place;
  static constexpr int kLag = 1, kSums = kGates, kSent = 1;

  struct Inputs {
    Vector<float, kUnits> projected[kGates];
  };

  struct Turn {
    float sent[kSent][kUnits];
    float saved[kSaved][kUnits];
  };

  __device__ __forceinline__ void fetch(Inputs& inputs, int64_t step) const {
    projected.fetch(inputs.projected, step);
  }

  __device__ __forceinline__ void start() {
    const ChannelVector& given = place.direction.bias;
    this->load_carried(place.direction.first_states);
    Track<T, kGates, kUnits, kRegular>({const_cast<void*>(given.data), 0, 0, given.stride}, place).load(bias);
  }

  template <bool kPrecise>
  __device__ __forceinline__ Turn advance(const float (&sums)[kSums][kUnits], const Inputs& inputs,
                                          const TimeStep& now, const TimeStep&) {
    Turn turn;
    const auto apply = [&](auto formula) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        GateSums gates[kGates];
        float own[kStates], kept[kSaved] = {};
        for (int i = 0; i < kGates; ++i)
          gates[i] = {sums[i][unit], inputs.projected[i].elements[unit], bias[i][unit]};
        for (int i = 0; i < kStates; ++i) own[i] = carried[i][0][unit];
        formula.forward(gates, own, kept);
        for (int i = 0; i < kStates; ++i) carried[i][0][unit] = own[i];
        for (int i = 0; i < kSaved; ++i) turn.saved[i][unit] = kept[i];
      }
    };
    if (now.is_active) dispatch_formula<kKind, kPrecise>(place.is_tanh, apply);
    for (int unit = 0; unit < kUnits; ++unit) turn.sent[0][unit] = carried[0][0][unit];
    return turn;
  }

  __device__ __forceinline__ void write(const Turn& turn, const Inputs&, const TimeStep& now,
                                        const TimeStep&) const {
    if (!now.is_active) return;
    this->states.store(turn.sent, now.step);
    if (Base::kSaves && this->saved.exists()) this->saved.store(turn.saved, now.step);
  }

  __device__ __forceinline__ void finish() const { this->store_carried(place.direction.last_states); }

  Track<float, kGates, kUnits, kRegular> projected{place.direction.projected, place};
  float bias[kGates][kUnits];
};

// What is carried are the gradients of the states, and what is sent those of a step's sums.
template <RnnKind kKind, class T, bool kRegular>
struct GradientCell : CellBase<kKind, T, kRegular> {
  using Base = CellBase<kKind, T, kRegular>;
  using Base::carried, Base::kGates, Base::kSaved, Base::kStates, Base::kUnits, Base::place;
  static constexpr int kLag = 0, kSums = 1, kSent = kGates;

  struct Elements {
    Vector<T, kUnits> state[1];
    Vector<T, kUnits> grad[1];
  };
  struct WithSaved : Elements {
    Vector<T, kUnits> saved[kSaved];
  };
  using Inputs = std::conditional_t<Base::kSaves, WithSaved, Elements>;

  struct Turn {
    float sent[kSent][kUnits];
    float grad_projected[kGates][kUnits];
  };

  __device__ __forceinline__ void fetch(Inputs& inputs, int64_t step) const {
    this->states.fetch(inputs.state, step), grad_states.fetch(inputs.grad, step);
    if constexpr (Base::kSaves) this->saved.fetch(inputs.saved, step);
  }

  __device__ __forceinline__ void start() { this->load_carried(place.direction.grad_last_states); }

  template <bool kPrecise>
  __device__ __forceinline__ Turn advance(const float (&sums)[kSums][kUnits], const Inputs& inputs,
                                          const TimeStep& now, const TimeStep& before) {
    Turn turn{};
    float state[kUnits], grad[kUnits];
    inputs.state[0].to_floats(state), inputs.grad[0].to_floats(grad);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      float& of_hidden = carried[0][0][unit];
      if (now.is_active) of_hidden += grad[unit];
      if (before.is_active) of_hidden += sums[0][unit];
    }
    const auto apply = [&](auto formula) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        GateGradients gates[kGates];
        float own[kStates], kept[kSaved] = {};
        if constexpr (Base::kSaves) {
          for (int i = 0; i < kSaved; ++i) kept[i] = inputs.saved[i].elements[unit];
        }
        for (int i = 0; i < kStates; ++i) own[i] = carried[i][0][unit];
        formula.backward(state[unit], kept, own, gates);
        for (int i = 0; i < kStates; ++i) carried[i][0][unit] = own[i];
        for (int i = 0; i < kGates; ++i)
          turn.sent[i][unit] = gates[i].of_recurred, turn.grad_projected[i][unit] = gates[i].of_projected;
      }
    };
    if (now.is_active) dispatch_formula<kKind, kPrecise>(place.is_tanh, apply);
    return turn;
  }

  __device__ __forceinline__ void write(const Turn& turn, const Inputs& inputs, const TimeStep& now,
                                        const TimeStep& before) const {
    // With gates and with checks, all the tracks would not fit the registers.
    if constexpr (Base::kSaves && !kRegular) {
      GradientCell{{place.anew()}}.store(turn, inputs, now, before);
    } else {
      store(turn, inputs, now, before);
    }
  }

  __device__ __forceinline__ void store(const Turn& turn, const Inputs& inputs, const TimeStep& now,
                                        const TimeStep& before) const {
    if (now.is_active) grad_projected.store(turn.grad_projected, now.step);
    if (now.is_active && kKind == RnnKind::kGru) grad_recurred.store(turn.sent, now.step);
    if (!before.is_active) return;
    float previous[1][kUnits];
    now.is_active ? inputs.state[0].to_floats(previous[0])
                  : Track<T, 1, kUnits, kRegular>(place.direction.first_states[0], place).load(previous);
    previous_states.store(previous, before.step);
  }

  __device__ __forceinline__ void finish() const { this->store_carried(place.direction.grad_first_states); }

  Track<T, 1, kUnits, kRegular> grad_states{place.direction.grad_states, place};
  Track<T, kGates, kUnits, kRegular> grad_projected{place.direction.grad_projected, place};
  Track<T, kGates, kUnits, kRegular> grad_recurred{place.direction.grad_recurred, place};
  Track<T, 1, kUnits, kRegular> previous_states{place.direction.previous_states, place};
};

template <RnnKind kKind, bool kBackward, class T, bool kRegular>
using CellOf =
    std::conditional_t<kBackward, GradientCell<kKind, T, kRegular>, ForwardCell<kKind, T, kRegular>>;

}  // namespace fusewright
