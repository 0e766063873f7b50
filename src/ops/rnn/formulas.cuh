// What each kind of cell computes for one unit, in float32.
//
//   forward    advances the states by the sums of each gate, and gives what backward needs of that
//   backward   takes the states' gradients back over a step, and gives the gates'. What it leaves as the
//              hidden state's gradient is the part that does not pass through the weight.
#pragma once

#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/rnn/recurrence.h"
#include "runtime/launch.cuh"

namespace fusewright {

// Beside a 16-bit or TF32 product, the GPU's own instruction is precise enough.
template <bool kPrecise>
__device__ __forceinline__ float tanh_of_state(float x) {
  return kPrecise ? Tanh::value(x) : fast_tanh(x);
}

struct GateSums {
  float recurred;   // which comes last, so it is added last
  float projected;  // with its bias
  float bias;       // of `recurred`

  __device__ __forceinline__ float total() const { return recurred + (projected + bias); }
};

struct GateGradients {
  float of_recurred;
  float of_projected;

  GateGradients() = default;
  __device__ __forceinline__ GateGradients(float of_total) : GateGradients(of_total, of_total) {}
  __device__ __forceinline__ GateGradients(float of_recurred, float of_projected)
      : of_recurred(of_recurred), of_projected(of_projected) {}
};

// h = tanh(a), or relu(a)
template <bool kPrecise, bool kIsTanh>
struct Elman {
  __device__ __forceinline__ static void forward(const GateSums* gates, float* states, float*) {
    states[0] = kIsTanh ? tanh_of_state<kPrecise>(gates[0].total()) : Relu::value(gates[0].total());
  }

  __device__ __forceinline__ static void backward(float state, const float*, float* grads,
                                                  GateGradients* gates) {
    gates[0] = times_slope(std::conditional_t<kIsTanh, Tanh, Relu>{}, grads[0], state, true);
    grads[0] = 0;
  }
};

// c = f c + i g;  h = o tanh(c)
template <bool kPrecise>
struct Lstm {
  using Gate = Sigmoid<kPrecise>;

  __device__ __forceinline__ static void forward(const GateSums* gates, float* states, float* saved) {
    const float i = Gate::value(gates[0].total()), f = Gate::value(gates[1].total()),
                g = tanh_of_state<kPrecise>(gates[2].total()), o = Gate::value(gates[3].total());
    saved[0] = i, saved[1] = f, saved[2] = g, saved[3] = o, saved[4] = states[1];
    states[1] = fmaf(f, states[1], i * g);
    states[0] = o * tanh_of_state<kPrecise>(states[1]);
  }

  __device__ __forceinline__ static void backward(float, const float* saved, float* grads,
                                                  GateGradients* gates) {
    const float i = saved[0], f = saved[1], g = saved[2], o = saved[3], c = saved[4];
    const float squashed = tanh_of_state<kPrecise>(fmaf(f, c, i * g));
    const float of_cell = fmaf(grads[0], o * Tanh::slope_at_output(squashed), grads[1]);
    gates[0] = of_cell * (g * Gate::slope_at_output(i));
    gates[1] = of_cell * (c * Gate::slope_at_output(f));
    gates[2] = of_cell * (i * Tanh::slope_at_output(g));
    gates[3] = grads[0] * (squashed * Gate::slope_at_output(o));
    grads[0] = 0, grads[1] = of_cell * f;
  }
};

// n = tanh(projected + r (recurred + bias));  h = n + z (h - n)
template <bool kPrecise>
struct Gru {
  using Gate = Sigmoid<kPrecise>;

  __device__ __forceinline__ static void forward(const GateSums* gates, float* states, float* saved) {
    const float r = Gate::value(gates[0].total()), z = Gate::value(gates[1].total()),
                recurred = gates[2].recurred + gates[2].bias,
                n = tanh_of_state<kPrecise>(fmaf(r, recurred, gates[2].projected));
    saved[0] = r, saved[1] = z, saved[2] = n, saved[3] = recurred, saved[4] = states[0];
    states[0] = fmaf(z, states[0] - n, n);
  }

  __device__ __forceinline__ static void backward(float, const float* saved, float* grads,
                                                  GateGradients* gates) {
    const float r = saved[0], z = saved[1], n = saved[2], recurred = saved[3], h = saved[4];
    const float of_candidate = grads[0] * ((1.0f - z) * Tanh::slope_at_output(n));
    gates[0] = of_candidate * (recurred * Gate::slope_at_output(r));
    gates[1] = grads[0] * ((h - n) * Gate::slope_at_output(z));
    gates[2] = {of_candidate * r, of_candidate};
    grads[0] *= z;
  }
};

// Calls `body` with the formula. It branches here once for all of its units.
template <RnnKind kKind, bool kPrecise, class Body>
__device__ __forceinline__ void dispatch_formula(bool is_tanh, Body body) {
  if constexpr (kKind == RnnKind::kElman) {
    is_tanh ? body(Elman<kPrecise, true>{}) : body(Elman<kPrecise, false>{});
  } else {
    body(std::conditional_t<kKind == RnnKind::kLstm, Lstm<kPrecise>, Gru<kPrecise>>{});
  }
}

// Calls `body.template operator()<kKind>()`.
template <class Body>
void dispatch_kind(RnnKind kind, Body body) {
  dispatch_among<RnnKind::kElman, RnnKind::kLstm, RnnKind::kGru>(kind, body);
}

}  // namespace fusewright
