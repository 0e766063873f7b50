// Finds the families that float16 parts cannot be trusted with, and does their passes (plan.h) in float64.
// docs/accuracy.md has the argument.
//
// A block takes a run of units. For each family in it, a warp joins the summaries, which nearly always ends
// the matter. A barrier then shares the verdicts.
#include "ops/attention/careful_pass.cuh"

namespace fusewright::sm90 {
namespace {

struct CarefulLaunch {
  AttentionPanel panel;
  PassPlan plans[3];
  int units_of_family;  // over all passes
  RedoCounters* counters;
};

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
  if (isnan(key)) return Verdict::kNonFiniteKeys;
  if (isnan(query + scale + grad + value + of_queries.shown)) return Verdict::kNonFinite;
  bool is_safe = scale * spread * query * key <= 0x1p15f;
  float smallest = 1.0f;
  for (const float size : {query, grad, key, value, scale})
    is_safe &= size <= 0x1p30f, smallest *= size == 0.0f ? 1.0f : fminf(size, 1.0f);
  is_safe &= smallest >= 0x1p-70f && of_queries.shown >= 0x1p-18f * spread * grad * value;
  return is_safe ? Verdict::kSafe : Verdict::kOdd;
}

template <int kWidth, bool kIsForward>
__global__ void __launch_bounds__(kCarefulThreads, 1)
    careful_attention_kernel(const __grid_constant__ CarefulLaunch launch) {
  using Pass = CarefulPass<kWidth, kIsForward>;
  constexpr int kWarps = kCarefulThreads / kWarpSize;
  __shared__ Verdict verdicts[kWarps];
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  const AttentionPanel& panel = launch.panel;
  const int count = launch.units_of_family, units = panel.families * count,
            share = ceil_div<int>(units, gridDim.x), begin = blockIdx.x * share,
            end = min(begin + share, units);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int first_family = begin / count; first_family * count < end; first_family += kWarps) {
    const int own_family = first_family + warp_index();
    const bool exists = own_family * count < end;
    const Verdict own = exists ? verdict_on(panel, own_family) : Verdict::kSafe;
    if (!kIsForward && exists && lane_index() == 0) panel.is_redone[own_family] = own != Verdict::kSafe;
    if (!__syncthreads_or(own != Verdict::kSafe)) continue;
    verdicts[warp_index()] = own;
    __syncthreads();
#pragma unroll 1
    for (int unit = max(begin, first_family * count); unit < min(end, (first_family + kWarps) * count);
         ++unit) {
      const int family = unit / count;
      const Verdict verdict = verdicts[family - first_family];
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
      Pass{panel, plan, shared, family, place / plan.units_of_head, index * kUnitRows}.run(verdict);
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
    dispatch_bool(!panel.problem.is_backward, [&]<bool kIsForward>() {
      const LaunchShape shape{
          std::min(panel.families * arguments.units_of_family, execution.device().multiprocessors),
          kCarefulThreads, sizeof(typename CarefulPass<kWidth, kIsForward>::Shared)};
      launch<careful_attention_kernel<kWidth, kIsForward>>(execution, shape, arguments);
    });
  });
}

}  // namespace fusewright::sm90
