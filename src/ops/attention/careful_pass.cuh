// One unit of a pass of attention (plan.h), in float64.
//
// The block's own rows go to shared memory, and a warp has 16 of them. The other side follows in slices,
// through registers and two buffers, with one barrier for each. Its first operand takes the scores' scale.
// mma may see K in any order that both operands agree on, so the weights are multiplied where the scores left
// them.
//
// In stock's definition, what a causal mask hides is still multiplied by its weight of zero, so a NaN or an
// infinity there spoils results.
#pragma once

#include "block/sm90/double_mma.cuh"
#include "math/fast.h"
#include "ops/attention/rows.cuh"

namespace fusewright::sm90 {

inline constexpr int kUnitRows = kTilesOfUnit * kTileRows, kCarefulThreads = 2 * kUnitRows;

enum class Verdict { kSafe, kOdd, kNonFinite, kNonFiniteKeys };

// For x <= 0, with float64's range and float32's precision. Conversions would take longer than these shifts.
__device__ __forceinline__ double wide_exp(double x) {
  constexpr double kRounder = 0x1.8p29;  // which leaves 23 bits after the point
  const uint64_t power = __double_as_longlong(fma(x, 1.4426950408889634, kRounder));
  const uint32_t doubled = __float_as_uint(fast_exp2(__uint_as_float(0x3f800000 | (power & 0x7fffff)))),
                 exponent = static_cast<uint32_t>(power >> 23) + 1023 - 128;
  const double result = __hiloint2double((doubled >> 3) + (exponent << 20), doubled << 29);
  return x >= -708.0 ? result : x < 0.0 ? 0.0 : x;
}

template <int kWidth, bool kIsForward>
struct CarefulPass {
  static constexpr int kSliceRows = kWidth == 128 ? 16 : 32, kAtoms = kSliceRows / 8;
  static constexpr int kRowsApart = kCarefulThreads / kWidth, kFetched = kSliceRows / kRowsApart;
  using Scores = double[kAtoms][4];
  using Sums = double[kWidth / 8][4];
  using OwnValue = std::conditional_t<kWidth == 128, float, double>;  // as shared memory allows
  static constexpr int kResults = 1 + (!kIsForward && can_join_gradients(kWidth));

  // What backward knows of a query.
  struct Query {
    double shift;
    double log_of_sum;
    double delta;

    __device__ __forceinline__ double weight(double score) const {
      const double x = score - shift - log_of_sum;
      return wide_exp(x > 0.0 ? 0.0 : x);
    }
  };

  // The pitches keep each way of reading clear of bank conflicts.
  struct Slice {
    double operands[2][kSliceRows][kWidth + 2];
    Query queries[kSliceRows];
  };

  struct Shared {
    // As mma's A: rows that are 8 apart lie side by side, and channels in the order of `multiply`.
    OwnValue own[2][kUnitRows / 2][kWidth + (kWidth == 128 ? 8 : 1)][2];
    Query own_queries[kUnitRows];
    Slice slices[2];
    float hidden[2][kRowsApart][kWidth];  // zero or NaN: what hidden rows add to each result's channels
  };

  // A thread's share of a slice, on its way there.
  struct Fetched {
    float values[2][kFetched];
    float statistics[2];
    double delta;

    __device__ __forceinline__ Query query() const { return {statistics[0], statistics[1], delta}; }
  };

  const AttentionPanel& panel;
  const PassPlan& plan;
  Shared& shared;
  int family;
  int member;
  int first_row;
  const AttentionProblem& problem = panel.problem;
  const bool has_queries = kIsForward || owns_queries(plan.pass),
             has_slopes = !kIsForward && needs_slopes(plan.pass);
  const AttentionSide &own_side = has_queries ? panel.queries : panel.keys,
                      &other_side = has_queries ? panel.keys : panel.queries;

  __device__ __forceinline__ void run(Verdict verdict) const {
    const int tile = first_row / kTileRows;
    const TileRange seen = visible_tiles(panel, plan.pass, tile, tile + kTilesOfUnit - 1);
    const int begin = min(seen.first * kTileRows, other_side.rows),
              end = min(seen.end * kTileRows, other_side.rows);
    __syncthreads();  // the last unit is finished
    load_own_rows();
#pragma unroll 1
    for (int operand = 0; operand < 2; ++operand) {
      shared.hidden[operand][threadIdx.x / kWidth][threadIdx.x % kWidth] =
          verdict == Verdict::kOdd || !plan.results[operand].data
              ? 0.0f
              : hidden_terms(operand, has_queries ? end : 0, has_queries ? other_side.rows : begin);
    }

    Sums sums[kResults] = {};
    double shifts[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    int buffer = 0;
#pragma unroll 1
    for (int other_member = 0; other_member < other_side.members.value(); ++other_member) {
      Fetched fetched = fetch(other_member, begin);
#pragma unroll 1
      for (int first = begin; first < (kIsForward && verdict != Verdict::kOdd ? other_side.rows : end);
           first += kSliceRows, buffer ^= 1) {
        Slice& slice = shared.slices[buffer];
        store(fetched, slice);
        const bool is_hidden = kIsForward && first >= end;
        if (!__syncthreads_or(!is_hidden || awaits_hidden_scores(totals, verdict))) break;
        Scores scores = {};
        multiply(scores, slice, 0);
        if (problem.mask.data) add_mask(scores, member + other_member, first);
        hide_edges(scores, first);
        if (is_hidden) {
#pragma unroll
          for (int i = 0; i < 4 * kAtoms; ++i) totals[i / 2 % 2] += isnan(scores[i / 4][i % 4]) ? NAN : 0.0;
        } else {
          kIsForward ? weigh_online(scores, sums[0], shifts, totals) : weigh_again(scores, slice);
        }
        if constexpr (kResults == 2) {
          if (has_slopes && plan.results[1].data) add_weighted(sums[1], scores, slice, 1);
        }
        if (has_slopes) multiply_by_slopes(scores, slice);
        fetched = fetch(other_member, first + kSliceRows);
        if (!is_hidden) add_weighted(sums[0], scores, slice, !has_slopes);
      }
    }
    __syncthreads();  // for `hidden`, where there was no slice
    double factors[2] = {1.0, 1.0};
    if (kIsForward) normalise(factors, shifts, totals);
    write(sums[0], factors, !has_slopes);
    if constexpr (kResults == 2) {
      if (has_slopes && plan.results[1].data) write(sums[1], factors, 1);
    }
  }

 private:
  __device__ __forceinline__ static int row_of(int half) {
    const unsigned thread = fresh_thread_index();
    return thread / kWarpSize * 16 + thread % kWarpSize / 4 + 8 * half;
  }

  // Of a lane's score or sum `index`.
  __device__ __forceinline__ static int column_of(int index) {
    return index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
  }

  // A thread's share of the rows of a side from `first` on: one channel, in rows that are kRowsApart.
  template <int kCount>
  __device__ __forceinline__ void read(float (&values)[kCount], const AttentionSide& side, int operand,
                                       int of_member, int first) const {
    const Matrices& matrices = side.operands[operand];
    const unsigned thread = fresh_thread_index(), row = thread / kWidth, column = thread % kWidth;
    const int rows = column < matrices.columns ? side.rows - first - row : 0;
    const float* source =
        panel.row_of(matrices, side, fresh(family), of_member, first + row) + column * matrices.column_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i, source += kRowsApart * matrices.row_stride)
      values[i] = i * kRowsApart < rows ? *source : 0.0f;
  }

  __device__ __forceinline__ void read_query(Fetched& fetched, int of_member, int row) const {
    fetched.statistics[0] = fetched.statistics[1] = fetched.delta = 0.0f;
    if (row >= problem.queries) return;
    const Matrices& statistics = problem.statistics;
    const float* source = panel.row_of(statistics, panel.queries, fresh(family), of_member, row);
    fetched.statistics[0] = source[0];
    if (statistics.columns == 2) fetched.statistics[1] = source[statistics.column_stride];
    fetched.delta = panel.deltas[panel.queries.first_tile(fresh(family), of_member) * kTileRows + row];
  }

  __device__ __forceinline__ void load_own_rows() const {
    const bool has_query = has_queries && has_slopes && threadIdx.x < kUnitRows;
    Fetched fetched;
    if (has_query) read_query(fetched, member, first_row + threadIdx.x);
#pragma unroll 1
    for (int operand = 0; operand <= has_slopes; ++operand) {
      float values[kUnitRows / kRowsApart];
      read(values, own_side, operand, member, first_row);
      const unsigned thread = fresh_thread_index(), channel = thread % kWidth,
                     place = channel / 16 * 16 + channel / 2 % 2 * 8 + channel / 4 % 4 * 2 + channel % 2;
#pragma unroll
      for (int i = 0, row = 0; row < kUnitRows; ++i, row += kRowsApart)
        shared.own[operand][row / 16 * 8 + row % 8 + thread / kWidth][place][row / 8 % 2] = values[i];
    }
    if (has_query) shared.own_queries[threadIdx.x] = fetched.query();
  }

  __device__ __forceinline__ Fetched fetch(int of_member, int first) const {
    Fetched fetched;
    for (int operand = 0; operand < 2; ++operand)
      read(fetched.values[operand], other_side, operand, of_member, first);
    if (!has_queries && threadIdx.x < kSliceRows) read_query(fetched, of_member, first + threadIdx.x);
    return fetched;
  }

  __device__ __forceinline__ void store(const Fetched& fetched, Slice& slice) const {
    const unsigned thread = fresh_thread_index();
#pragma unroll
    for (int i = 0; i < kFetched; ++i) {
      const int row = thread / kWidth + i * kRowsApart, column = thread % kWidth;
      slice.operands[0][row][column] = double{problem.scale} * fetched.values[0][i];
      slice.operands[1][row][column] = fetched.values[1][i];
    }
    if (!has_queries && thread < kSliceRows) slice.queries[thread] = fetched.query();
  }

  // What the other side's rows in a range of whole tiles add to this thread's channel, hidden as they are.
  // Scores need not be known: one that is not finite has already spoilt its query's statistics.
  __device__ __forceinline__ float hidden_terms(int operand, int begin, int end) const {
    float sum = 0.0f;
    bool is_spoilt = false;
#pragma unroll 1
    for (int other_member = 0; other_member < other_side.members.value(); ++other_member) {
#pragma unroll 1
      for (int first = begin; first < end; first += kTileRows) {
        float values[kTileRows / kRowsApart];
        read(values, other_side, operand, other_member, first);
        if (!has_queries && threadIdx.x < kTileRows) {
          Fetched fetched;
          read_query(fetched, other_member, first + threadIdx.x);
          is_spoilt |= isnan(fetched.query().weight(-INFINITY) * (operand == 0 ? fetched.delta : 0.0));
        }
#pragma unroll
        for (const float value : values) sum = fmaf(value, 0.0f, sum);
      }
    }
    return __syncthreads_or(is_spoilt) ? NAN : sum;
  }

  // Whether a hidden score could still spoil one of this lane's rows. A query that is not finite has no
  // finite score, so by now its total is NaN or zero.
  __device__ __forceinline__ static bool awaits_hidden_scores(const double (&totals)[2], Verdict verdict) {
    bool awaits = false;
    for (const double share : totals) {
      const double total = quad_sum(share);
      awaits |= verdict == Verdict::kNonFiniteKeys ? !isnan(total) : total == 0.0;
    }
    return awaits;
  }

  // Of each 16 channels, a lane takes four neighbours in two steps.
  template <int kCount>
  __device__ __forceinline__ void multiply(double (&sums)[kCount][4], const Slice& slice, int operand,
                                           int first_atom = 0) const {
    const unsigned thread = fresh_thread_index(), line = thread % kWarpSize / 4;
    const auto* own = &shared.own[operand][thread / 4][thread % 4 * 2];
    const auto* other = &slice.operands[operand][8 * first_atom + line];
    constexpr int kUnrolled = kIsForward && kWidth < 128 ? 4 : 1;
#pragma unroll kUnrolled
    for (int k = 0; k < kWidth; k += 16) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const auto [a] = Vector<OwnValue, 4>::load(own[k + 8 * step]);
#pragma unroll
        for (int atom = 0; atom < kCount; ++atom)
          mma(sums[atom], {a[0], a[1], a[2], a[3]},
              Vector<double, 2>::load(&other[8 * atom][k + thread % 4 * 4 + 2 * step]).elements);
      }
    }
  }

  __device__ __forceinline__ void add_mask(Scores& scores, int of_queries, int first) const {
    const Matrices& mask = problem.mask;
    const float* of_head = panel.row_of(mask, panel.queries, fresh(family), of_queries, 0);
#pragma unroll
    for (int i = 0; i < 4 * kAtoms; ++i) {
      const int own = min(first_row + row_of(i / 2 % 2), own_side.rows - 1),
                other = min(first + column_of(i), other_side.rows - 1);
      const float added = of_head[(has_queries ? own : other) * mask.row_stride +
                                  (has_queries ? other : own) * mask.column_stride];
      double& score = scores[i / 4][i % 4];
      // So large a mask swallows a score in float32, and the other direction may have run there.
      score =
          fabsf(added) > 0x1p20f && fabs(score) < 0x1p20 ? added + static_cast<float>(score) : added + score;
    }
  }

  // Those past the other side's end, and those of keys that come after their query.
  __device__ __forceinline__ void hide_edges(Scores& scores, int first) const {
    const bool meets_diagonal =
        problem.is_causal && (has_queries ? first + kSliceRows > first_row : first < first_row + kUnitRows);
    if (first + kSliceRows <= other_side.rows && !meets_diagonal) return;
#pragma unroll
    for (int i = 0; i < 4 * kAtoms; ++i) {
      const int own = first_row + row_of(i / 2 % 2), other = first + column_of(i);
      double& score = scores[i / 4][i % 4];
      if (problem.is_causal && (has_queries ? other > own : own > other)) score -= INFINITY;  // keeps a NaN
      if (other >= other_side.rows) score = -INFINITY;
    }
  }

  __device__ __forceinline__ void weigh_online(Scores& scores, Sums& sums, double (&shifts)[2],
                                               double (&totals)[2]) const {
    const auto larger = [](double a, double b) { return b > a ? b : a; };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      double largest = shifts[half];
#pragma unroll
      for (const auto& atom : scores) largest = larger(larger(largest, atom[2 * half]), atom[2 * half + 1]);
      largest = across_quad(largest, larger);
      const bool is_masked = largest == -INFINITY || (largest < problem.lowest_score && problem.mask.data);
      const double shift = is_masked ? 0.0 : largest, fading = wide_exp(shifts[half] - shift);
      shifts[half] = largest, totals[half] *= fading;
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
#pragma unroll
        for (auto& atom : scores) atom[i] = wide_exp(atom[i] - shift), totals[half] += atom[i];
#pragma unroll
        for (auto& atom : sums) atom[i] *= fading;
      }
    }
  }

  // Of a lane's score `index`.
  __device__ __forceinline__ const Query& query_of(int index, const Slice& slice) const {
    const Query* queries = has_queries ? &shared.own_queries[row_of(0)] : &slice.queries[column_of(0)];
    return queries[has_queries ? index / 2 % 2 * 8 : index / 4 * 8 + index % 2];
  }

  __device__ __forceinline__ void weigh_again(Scores& scores, const Slice& slice) const {
#pragma unroll
    for (int i = 0; i < 4 * kAtoms; ++i)
      scores[i / 4][i % 4] = query_of(i, slice).weight(scores[i / 4][i % 4]);
  }

  __device__ __forceinline__ void multiply_by_slopes(Scores& scores, const Slice& slice) const {
    constexpr int kAtOnce = kWidth == 32 ? kAtoms : 2;  // as registers allow
#pragma unroll
    for (int first = 0; first < kAtoms; first += kAtOnce) {
      double slopes[kAtOnce][4] = {};
      multiply(slopes, slice, 1, first);
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        // By definition an infinite slope is part of its row's delta, and so gives a NaN.
        const double slope = slopes[i / 4][i % 4];
        scores[first + i / 4][i % 4] *= fma(slope, 0.0, slope) - query_of(4 * first + i, slice).delta;
      }
    }
  }

  __device__ __forceinline__ void add_weighted(Sums& sums, const Scores& weights, const Slice& slice,
                                               int operand) const {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const auto* rows = &slice.operands[operand][8 * atom + lane_index() % 4 * 2];
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        const int column = 8 * i + lane_index() / 4;
        mma(sums[i], {weights[atom][0], weights[atom][2], weights[atom][1], weights[atom][3]},
            {rows[0][column], rows[1][column]});
      }
    }
  }

  // Also writes the statistics.
  __device__ __forceinline__ void normalise(double (&factors)[2], const double (&shifts)[2],
                                            const double (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const double total = quad_sum(totals[half]);
      const int row = first_row + row_of(half);
      const bool is_masked = total == 0.0;
      factors[half] = is_masked ? 0.0 : reciprocal(total);
      if (row >= own_side.rows || !problem.statistics.data || lane_index() % 4 != 0) continue;
      const float largest = is_masked ? 0.0f : shifts[half];
      write_statistics(problem.statistics, panel.row_of(problem.statistics, own_side, family, member, row),
                       largest, is_masked ? 0.0f : shifts[half] - largest + logf(total));
    }
  }

  __device__ __forceinline__ void write(const Sums& sums, const double (&factors)[2], int operand) const {
    const Matrices& result = plan.results[operand];
    float hidden[kWidth / 4] = {};
#pragma unroll 1
    for (const auto& channels : shared.hidden[operand]) {
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) hidden[i] += channels[column_of(i / 2 * 4 + i % 2)];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + row_of(half), first = column_of(0);
      if (row >= own_side.rows) continue;
      float* target = panel.row_of(result, own_side, family, member, row) + first * result.column_stride;
#pragma unroll
      for (int i = 0; i < kWidth / 4; target += (i % 2 ? 7 : 1) * result.column_stride, ++i) {
        if (first + column_in_warp(0, i) < result.columns)
          *target = static_cast<float>(sums[i / 2][2 * half + i % 2] * factors[half]) + hidden[i];
      }
    }
  }

  // Of a sum of weights, which float32 holds. A division would be a call.
  __device__ __forceinline__ static double reciprocal(double total) {
    const double guess = fast_reciprocal(total);
    return guess * (2.0 - total * guess);
  }
};

}  // namespace fusewright::sm90
