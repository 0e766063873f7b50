// A warp's 16 rows of an operand or a result, in the registers in which wgmma takes or leaves them.
//
// Lane 4 g + t has rows g and g + 8 and, of each 16 channels, the four from 4 t on. That is not wgmma's order
// of channels, but all operands and results agree on it, and it makes whole vectors of them.
#pragma once

#include "block/sm90/pipeline.cuh"
#include "block/sm90/split/sums.cuh"
#include "ops/attention/plan.h"

namespace fusewright::sm90 {

using RowSplit = HalfSplit<Precision::kFloat32>;

inline constexpr float kLog2e = 1.4426950408889634f;

template <class T, class Join>
__device__ __forceinline__ T across_quad(T value, Join join) {
  value = join(value, __shfl_xor_sync(kAllLanes, value, 1));
  return join(value, __shfl_xor_sync(kAllLanes, value, 2));
}

template <class T>
__device__ __forceinline__ T quad_sum(T value) {
  return across_quad(value, [](T a, T b) { return a + b; });
}

// For magnitudes. It keeps a NaN.
__device__ __forceinline__ float warp_largest(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value) & 0x7fffffff));
}

// Within its tile.
__device__ __forceinline__ int own_row(int half) {
  const unsigned thread = fresh_thread_index();
  return thread / kWarpSize % 4 * 16 + thread % kWarpSize / 4 + 8 * half;
}

// wgmma's A, for each 16 along K.
template <int kDepth>
struct PartFragments {
  uint32_t parts[2][kDepth / 16][4];

  __device__ __forceinline__ void pin() {
    for (auto& part : parts) {
#pragma unroll
      for (auto& step : part) sm90::pin(step);
    }
  }

  __device__ __forceinline__ void store(TileParts<kDepth>& target) const {
    const int row = own_row(0), word = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      for (int part = 0; part < 2; ++part)
        target[part][i / 2][row + i % 2 * 8][word] = parts[part][i / 4][i % 4];
    }
  }
};

template <int kWidth>
struct WarpRows {
  float values[2][kWidth / 4];

  // `tile` is where its first row starts, and has `rows`. All else is zero.
  __device__ __forceinline__ static WarpRows load(const Matrices& matrices, const float* tile, int rows) {
    WarpRows found = {};
    for_each_vector(
        matrices, tile, rows,
        [&](int half, int i, const float* source) {
          Vector<float, 4>::load(source).to_floats(found.values[half] + i);
        },
        [&](int half, int i, const float* source) { found.values[half][i] = *source; });
    return found;
  }

  __device__ __forceinline__ void store(const Matrices& matrices, float* tile, int rows) const {
    for_each_vector(
        matrices, tile, rows,
        [&](int half, int i, float* target) {
          Vector<float, 4>::from_floats(values[half] + i).store_global(target);
        },
        [&](int half, int i, float* target) { *target = values[half][i]; });
  }

  __device__ __forceinline__ void pin() { sm90::pin(values[0]), sm90::pin(values[1]); }

  // Where wgmma's sum `index` belongs.
  __device__ __forceinline__ float& of_sum(int index) {
    return values[index / 2 % 2][index / 4 * 2 + index % 2];
  }

  struct Split {
    PartFragments<kWidth> fragments;
    float unscale[2];
    float largest;  // of this lane's rows, as Summary has it
  };

  __device__ __forceinline__ Split split() const {
    Split result{.largest = 0.0f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0.0f;
#pragma unroll
      for (const float value : values[half]) largest = larger_magnitude(largest, value);
      largest = across_quad(largest, larger_magnitude);
      const RowSplit scale(largest);
#pragma unroll
      for (int i = 0; i < kWidth / 4; i += 2) {
        auto& [high, low] = result.fragments.parts;
        scale.split(values[half][i], values[half][i + 1], high[i / 4][i % 4 + half],
                    low[i / 4][i % 4 + half]);
      }
      result.unscale[half] = scale.unscale();
      result.largest = larger_magnitude(result.largest, fmaf(largest, 0.0f, largest));
    }
    return result;
  }

  // Whether a value is so far below its row's largest that its parts keep less than TF32 would.
  __device__ __forceinline__ bool has_faint_value(const float (&unscale)[2]) const {
    bool found = false;
    for (int half = 0; half < 2; ++half) {
      uint32_t least = ~0u;
#pragma unroll
      for (const float value : values[half]) least = min(least, order_of_magnitude(value));
      // As floats, because ptxas 13.0 takes the bits of a product of powers of two for zero.
      found |= least != ~0u && __uint_as_float(least / 2 + 1) * 0x1p14f < unscale[half];
    }
    return found;
  }

 private:
  template <class Float, class OfVector, class OfValue>
  __device__ __forceinline__ static void for_each_vector(const Matrices& matrices, Float* tile, int rows,
                                                         OfVector of_vector, OfValue of_value) {
    const int first = fresh_thread_index() % 4 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row(half), columns = row < rows ? matrices.columns - first : 0;
      Float* place = tile + row * matrices.row_stride + first * matrices.column_stride;
      if (matrices.is_in_vectors) {
#pragma unroll
        for (int i = 0; i < kWidth / 4; i += 4) {
          if (4 * i < columns) of_vector(half, i, place + 4 * i);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kWidth / 4; place += (i % 4 == 3 ? 13 : 1) * matrices.column_stride, ++i) {
          if (i / 4 * 16 + i % 4 < columns) of_value(half, i, place);
        }
      }
    }
  }
};

// Splits the calling warp's rows into a tile's `operand`, and multiplies their scales by `factors`. Returns
// what Summary has of them, if `is_judged`.
template <int kWidth>
__device__ __forceinline__ float write_operand(AttentionTile<kWidth>& tile, int operand,
                                               const WarpRows<kWidth>& rows, bool is_judged,
                                               bool is_gradient = false,
                                               const float (&factors)[2] = {1.0f, 1.0f}) {
  // One faint value is chance. A faint channel has one in each of eight lanes.
  constexpr int kLeastFaintLanes = 4;
  // The weights of a row this small could underflow. A row of dO counts only beside the others.
  constexpr float kLeastUnscale = 0x1p-74f;
  const auto [fragments, unscale, largest] = rows.split();
  fragments.store(tile.operands[operand]);
  for (int half = 0; half < 2; ++half) {
    if (lane_index() % 4 == 0)
      tile.facts.unscale[operand][scale_position(own_row(half))] = unscale[half] * factors[half];
  }
  if (!is_judged) return 0.0f;
  bool is_odd = __popc(__ballot_sync(kAllLanes, rows.has_faint_value(unscale))) >= kLeastFaintLanes;
  for (const float own : unscale) is_odd |= !is_gradient && own != 0.0f && own < kLeastUnscale;
  return is_odd ? largest + INFINITY : largest;
}

// Of the calling warp, in a tile.
__device__ __forceinline__ void write_summary(const AttentionSide& side, int64_t tile, const Summary& own) {
  const Summary summary{{warp_largest(own.largest[0]), warp_largest(own.largest[1])},
                        warp_largest(own.shown)};
  if (lane_index() == 0) side.summaries[tile * (kTileRows / kRowsOfSummary) + warp_index() % 4] = summary;
}

// What backward needs of a query, whose row of `statistics` starts at `target`. `largest` is its largest
// score.
__device__ __forceinline__ void write_statistics(const Matrices& statistics, float* target, float largest,
                                                 float log_of_sum) {
  if (statistics.columns == 1) {
    *target = largest + log_of_sum;
  } else {
    target[0] = largest, target[statistics.column_stride] = log_of_sum;
  }
}

}  // namespace fusewright::sm90
