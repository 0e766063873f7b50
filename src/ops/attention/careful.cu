// The passes of attention (plan.h) in float64, for the families that float16 parts cannot be trusted with.
// docs/accuracy.md has the argument.
//
// A block takes a run of units. For each family in it, it joins the summaries, which nearly always ends the
// matter. Otherwise its own rows go to shared memory, and the other side follows in slices, which registers
// fetch ahead and two barriers enclose. A warp has 16 own rows. mma may see K in any order that both operands
// agree on, so the weights are multiplied where the scores left them.
#include "block/sm90/double_mma.cuh"
#include "math/fast.h"
#include "ops/attention/rows.cuh"

namespace fusewright::sm90 {
namespace {

using enum AttentionPass;

constexpr int kUnitRows = kTilesOfUnit * kTileRows, kCarefulThreads = 2 * kUnitRows;

struct CarefulLaunch {
  AttentionPanel panel;
  PassPlan plans[3];
  int units_of_family;  // over all passes
  RedoCounters* counters;
};

enum class Verdict { kSafe, kOdd, kNonFinite };

// These two are called by whole warps.
__device__ __forceinline__ Summary joined_summary(const AttentionSide& side, int family) {
  constexpr int kOfTile = kTileRows / kRowsOfSummary;
  const auto join = [](const Summary& a, const Summary& b) {
    return Summary{
        {larger_magnitude(a.largest[0], b.largest[0]), larger_magnitude(a.largest[1], b.largest[1])},
        larger_magnitude(a.shown, b.shown)};
  };
  const Summary* first = side.summaries + side.first_tile(family, 0) * kOfTile;
  Summary own{};
#pragma unroll 1
  for (int i = lane_index(); i < side.first_tile(1, 0) * kOfTile; i += kWarpSize) own = join(own, first[i]);
  return {{warp_largest(own.largest[0]), warp_largest(own.largest[1])}, warp_largest(own.shown)};
}

__device__ __forceinline__ Verdict verdict_on(const AttentionPanel& panel, int family) {
  const Summary of_queries = joined_summary(panel.queries, family),
                of_keys = joined_summary(panel.keys, family);
  const float query = of_queries.largest[0], grad = of_queries.largest[1], key = of_keys.largest[0],
              value = of_keys.largest[1], scale = fabsf(panel.problem.scale), spread = sqrtf(panel.width);
  if (isnan(query + grad + key + value + of_queries.shown + scale)) return Verdict::kNonFinite;
  bool is_safe = scale * spread * query * key <= 0x1p15f;
  float smallest = 1.0f;
  for (const float size : {query, grad, key, value, scale})
    is_safe &= size <= 0x1p30f, smallest *= size == 0.0f ? 1.0f : fminf(size, 1.0f);
  is_safe &= smallest >= 0x1p-70f && of_queries.shown >= 0x1p-18f * spread * grad * value;
  return is_safe ? Verdict::kSafe : Verdict::kOdd;
}

// With float64's range and float32's precision.
__device__ __forceinline__ double wide_exp(double x) {
  constexpr double kRounder = 0x1.8p52;
  const double power = x * 1.4426950408889634, shifted = power + kRounder;
  const double fraction = fast_exp2(static_cast<float>(power - (shifted - kRounder)));
  return power < -1022.0 ? 0.0 : fraction * __hiloint2double((__double2loint(shifted) + 1023) << 20, 0);
}

template <int kWidth>
struct CarefulKernel {
  static constexpr int kSliceRows = kWidth == 128 ? 16 : 32, kAtoms = kSliceRows / 8;
  static constexpr int kFetched = kSliceRows * kWidth / kCarefulThreads;
  using Scores = double[kAtoms][4];

  // The pitches keep each way of reading clear of bank conflicts.
  struct Shared {
    float own[2][kUnitRows][kWidth + 8];
    double other[2][kSliceRows][kWidth + 2];
    Verdict verdicts[kCarefulThreads / kWarpSize];
  };

  const AttentionPanel& panel;
  const PassPlan& plan;
  Shared& shared;
  int family;
  int member;
  int first_row;
  const AttentionProblem& problem = panel.problem;
  const bool has_queries = owns_queries(plan.pass), has_slopes = needs_slopes(plan.pass);
  const AttentionSide &own_side = has_queries ? panel.queries : panel.keys,
                      &other_side = has_queries ? panel.keys : panel.queries;

  __device__ __forceinline__ int row_of(int half) const {
    const unsigned thread = fresh_thread_index();
    return thread / kWarpSize * 16 + thread % kWarpSize / 4 + 8 * half;
  }

  // Calls `visit(i, row, column, value)` for a thread's share of kRows rows of a side, from `first` on.
  template <int kRows, int kUnrolled, class Visit>
  __device__ __forceinline__ void read(const AttentionSide& side, int operand, int of_member, int first,
                                       Visit visit) const {
    constexpr int kApart = kCarefulThreads / kWidth;
    const Matrices& matrices = side.operands[operand];
    const unsigned thread = fresh_thread_index(), row = thread / kWidth, column = thread % kWidth;
    const int rows = column < matrices.columns ? side.rows - first - row : 0;
    const float* source =
        panel.row_of(matrices, side, fresh(family), of_member, first + row) + column * matrices.column_stride;
#pragma unroll kUnrolled
    for (int i = 0; i < kRows / kApart; ++i, source += kApart * matrices.row_stride)
      visit(i, row + i * kApart, column, i * kApart < rows ? *source : 0.0f);
  }

  __device__ __forceinline__ void multiply(Scores& sums, int operand) const {
    const int line = lane_index() / 4, first = lane_index() % 4 * 2;
#pragma unroll 2
    for (int k = first; k < kWidth + first; k += 8) {
      const auto upper = Vector<float, 2>::load(&shared.own[operand][row_of(0)][k]),
                 lower = Vector<float, 2>::load(&shared.own[operand][row_of(1)][k]);
      const double a[] = {upper.elements[0], lower.elements[0], upper.elements[1], lower.elements[1]};
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom)
        mma(sums[atom], a, Vector<double, 2>::load(&shared.other[operand][8 * atom + line][k]).elements);
    }
  }

  // Calls `visit(index, query, key, exists)` for a lane's scores. The two are within their sides even if it
  // does not exist.
  template <class Visit>
  __device__ __forceinline__ void for_each_score(int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * kAtoms; ++i) {
      const int own = min(first_row + row_of(i / 2 % 2), own_side.rows - 1),
                column = first + i / 4 * 8 + lane_index() % 4 * 2 + i % 2,
                other = min(column, other_side.rows - 1);
      visit(i, has_queries ? own : other, has_queries ? other : own, column == other);
    }
  }

  __device__ __forceinline__ void find_scores(Scores& scores, int of_queries, int first) const {
    multiply(scores, 0);
    const float* mask = panel.row_of(problem.mask, panel.queries, fresh(family), of_queries, 0);
    for_each_score(first, [&](int i, int query, int key, bool exists) {
      double& score = scores[i / 4][i % 4];
      score *= problem.scale;
      const float added =
          problem.mask.data ? mask[query * problem.mask.row_stride + key * problem.mask.column_stride] : 0.0f;
      // So large a mask swallows a score in float32, and the other direction may have run there.
      score =
          fabsf(added) > 0x1p20f && fabs(score) < 0x1p20 ? added + static_cast<float>(score) : added + score;
      if (problem.is_causal && key > query) score -= INFINITY;  // which keeps a NaN, as stock does
      if (!exists) score = -INFINITY;
    });
  }

  __device__ __forceinline__ void weigh_online(Scores& scores, double (&sums)[kWidth / 8][4],
                                               double (&shifts)[2], double (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      double largest = shifts[half];
#pragma unroll
      for (const auto& atom : scores) largest = fmax(largest, fmax(atom[2 * half], atom[2 * half + 1]));
      largest = across_quad(largest, [](double a, double b) { return fmax(a, b); });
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

  __device__ __forceinline__ void weigh_for_gradient(Scores& scores, int of_queries, int first) const {
    const Matrices& statistics = problem.statistics;
    const float* of_head = panel.row_of(statistics, panel.queries, fresh(family), of_queries, 0);
    for_each_score(first, [&](int i, int query, int, bool exists) {
      const float* own = of_head + query * statistics.row_stride;
      const double x =
          scores[i / 4][i % 4] - own[0] - (statistics.columns == 2 ? own[statistics.column_stride] : 0.0f);
      scores[i / 4][i % 4] = exists ? wide_exp(x > 0.0 ? 0.0 : x) : 0.0;
    });
    if (!has_slopes) return;
    Scores slopes = {};
    multiply(slopes, 1);
    const double* deltas = panel.deltas + panel.queries.first_tile(family, of_queries) * kTileRows;
    for_each_score(first, [&](int i, int query, int, bool exists) {
      // By definition an infinite slope is part of its row's delta, and so gives a NaN.
      const double slope = slopes[i / 4][i % 4];
      if (exists) scores[i / 4][i % 4] *= fma(slope, 0.0, slope) - deltas[query];
    });
  }

  __device__ __forceinline__ void run(Verdict verdict) const {
    __syncthreads();  // the last unit's rows have been read
#pragma unroll 1
    for (int i = 0; i <= has_slopes; ++i)
      read<kUnitRows, 8>(own_side, i, member, first_row,
                         [&](int, int row, int column, float value) { shared.own[i][row][column] = value; });

    // A hidden key's NaN reaches every query in stock's definition.
    const int tile = first_row / kTileRows;
    const TileRange seen = verdict == Verdict::kNonFinite
                               ? TileRange{0, static_cast<int>(other_side.tiles.value())}
                               : visible_tiles(panel, plan.pass, tile, tile + kTilesOfUnit - 1);
    const int end = min(seen.end * kTileRows, other_side.rows);
    double sums[kWidth / 8][4] = {}, shifts[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    float fetched[2][kFetched];
#pragma unroll 1
    for (int other_member = 0; other_member < other_side.members.value(); ++other_member) {
      const auto fetch = [&](int first) {
        for (int operand = 0; operand < 2; ++operand)
          read<kSliceRows, kFetched>(other_side, operand, other_member, first,
                                     [&](int i, int, int, float value) { fetched[operand][i] = value; });
      };
      fetch(seen.first * kTileRows);
#pragma unroll 1
      for (int first = seen.first * kTileRows; first < end; first += kSliceRows) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2 * kFetched; ++i)
          shared.other[i % 2][(i / 2 * kCarefulThreads + threadIdx.x) / kWidth][threadIdx.x % kWidth] =
              fetched[i % 2][i / 2];
        __syncthreads();
        Scores scores = {};
        find_scores(scores, member + other_member, first);
        plan.pass == kOutput ? weigh_online(scores, sums, shifts, totals)
                             : weigh_for_gradient(scores, member + other_member, first);
        fetch(first + kSliceRows);
        add_weighted(sums, scores);
      }
    }
    finish(sums, shifts, totals);
  }

  __device__ __forceinline__ void add_weighted(double (&sums)[kWidth / 8][4], const Scores& weights) const {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const auto* rows = &shared.other[!has_slopes][8 * atom + lane_index() % 4 * 2];
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        const int column = 8 * i + lane_index() / 4;
        mma(sums[i], {weights[atom][0], weights[atom][2], weights[atom][1], weights[atom][3]},
            {rows[0][column], rows[1][column]});
      }
    }
  }

  __device__ __forceinline__ void finish(const double (&sums)[kWidth / 8][4], const double (&shifts)[2],
                                         const double (&totals)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const double total = quad_sum(totals[half]);
      const int row = first_row + row_of(half), first = lane_index() % 4 * 2;
      if (row >= own_side.rows) continue;
      const bool is_masked = total == 0.0;
      double factor = has_slopes ? problem.scale : 1.0;
      if (plan.pass == kOutput) factor = is_masked ? 0.0 : reciprocal(total);
      if (plan.pass == kOutput && problem.statistics.data && first == 0) {
        const float largest = is_masked ? 0.0f : shifts[half];
        write_statistics(problem.statistics, panel.row_of(problem.statistics, own_side, family, member, row),
                         largest, is_masked ? 0.0f : shifts[half] - largest + logf(total));
      }
      float* target =
          panel.row_of(plan.result, own_side, family, member, row) + first * plan.result.column_stride;
#pragma unroll
      for (int i = 0; i < kWidth / 4; target += (i % 2 ? 7 : 1) * plan.result.column_stride, ++i) {
        if (first + column_in_warp(0, i) < plan.result.columns)
          *target = sums[i / 2][2 * half + i % 2] * factor;
      }
    }
  }

  // Of a sum of weights, which float32 holds. A division would be a call.
  __device__ __forceinline__ static double reciprocal(double total) {
    const double guess = fast_reciprocal(total);
    return guess * (2.0 - total * guess);
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kCarefulThreads, 1)
    careful_attention_kernel(const __grid_constant__ CarefulLaunch launch) {
  using Kernel = CarefulKernel<kWidth>;
  constexpr int kWarps = kCarefulThreads / kWarpSize;
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  const AttentionPanel& panel = launch.panel;
  const int count = launch.units_of_family, units = panel.families * count,
            share = ceil_div<int>(units, gridDim.x), begin = blockIdx.x * share,
            end = min(begin + share, units);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int first_family = begin / count; first_family * count < end; first_family += kWarps) {
    const int own_family = first_family + warp_index();
    const Verdict own = own_family * count < end ? verdict_on(panel, own_family) : Verdict::kSafe;
    if (!__syncthreads_or(own != Verdict::kSafe)) continue;
    shared.verdicts[warp_index()] = own;
    __syncthreads();
#pragma unroll 1
    for (int unit = max(begin, first_family * count); unit < min(end, (first_family + kWarps) * count);
         ++unit) {
      const int family = unit / count;
      const Verdict verdict = shared.verdicts[family - first_family];
      if (verdict == Verdict::kSafe) continue;
      if (launch.counters && threadIdx.x == 0) atomicAdd(&launch.counters->redone_tiles, 1);
      // Neighbours come from both ends of a head, so that runs are about equally long.
      int place = unit % count, pass = 0;
      const auto units_of = [&](const PassPlan& plan) {
        return plan.units_of_head * (owns_queries(plan.pass) ? panel.problem.members : 1);
      };
      for (; place >= units_of(launch.plans[pass]); ++pass) place -= units_of(launch.plans[pass]);
      const PassPlan& plan = launch.plans[pass];
      const int turn = place % plan.units_of_head,
                index = turn % 2 ? plan.units_of_head - 1 - turn / 2 : turn / 2;
      Kernel{panel, plan, shared, family, place / plan.units_of_head, index * kUnitRows}.run(verdict);
    }
  }
}

}  // namespace

void launch_careful_attention(const AttentionPanel& panel, std::span<const PassPlan> plans,
                              const Execution& execution) {
  CarefulLaunch arguments{.panel = panel, .counters = execution.counters()};
  std::ranges::copy(plans, arguments.plans);
  for (const PassPlan& plan : plans)
    arguments.units_of_family += plan.units_of_head * (owns_queries(plan.pass) ? panel.problem.members : 1);
  dispatch_among<32, 64, 128>(panel.width, [&]<int kWidth>() {
    const LaunchShape shape{
        std::min(panel.families * arguments.units_of_family, execution.device().multiprocessors),
        kCarefulThreads, sizeof(typename CarefulKernel<kWidth>::Shared)};
    launch<careful_attention_kernel<kWidth>>(execution, shape, arguments);
  });
}

}  // namespace fusewright::sm90
