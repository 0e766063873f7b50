// The gradients of backward.cu in one pass, for contiguous groups that a cluster can hold.
//
// Each block has a stretch of the pixels of all its group's channels, and copies x and dy there to shared
// memory. A warp takes whole items: a part of one channel's stretch. It writes each item's sums, for the
// parameters' gradients. The block adds them up with the weights, behind barriers, and mails the totals to
// the cluster. Each thread then writes dx for what it copied.
#include "block/cluster.cuh"
#include "block/reduce.cuh"
#include "ops/group_norm/channel_gradient.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

struct HeldLaunch {
  GroupNormBackwardProblem problem;
  HeldGradientPlan plan;
  GradientSums* of_slab;
};

template <class T>
__global__ void __launch_bounds__(kHeldGradientWarps* kWarpSize, 4)
    held_backward_kernel(const __grid_constant__ HeldLaunch launch) {
  constexpr int kWidth = kVectorWidth<T>;
  using Row = Vector<T, kWidth>;
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  __shared__ GradientSums of_block[kMaxCluster];
  const GroupNormProblem& problem = launch.problem.forward;
  const HeldGradientPlan& plan = launch.plan;
  const int slices = plan.slices.value();
  if (slices > 1) mailbox.open(slices * sizeof(GradientSums));
  uint32_t group = blockIdx.x;
  const int slice = peel(group, plan.slices);
  uint32_t sample = group;
  const int first_channel = peel(sample, plan.groups) * plan.group_width;

  // `visit(channel, slab, offset, held, vectors)`: the last three are this lane's.
  const auto for_each_item = [&](auto visit) {
#pragma unroll 1
    for (int item = uniform_warp_index(); item < plan.items(); item += kHeldGradientWarps) {
      uint32_t in_group = item;
      const int part = slice * plan.parts.value() + peel(in_group, plan.parts),
                start = part * plan.item_length;
      const int64_t offset =
          (int64_t{group} * plan.group_width + in_group) * plan.length + start + lane_index();
      visit(first_channel + in_group, int64_t{sample} * plan.slabs_of_sample() + part, offset,
            reinterpret_cast<Row*>(memory) + 2 * item * plan.item_length + lane_index(),
            min(plan.item_length, plan.length - start) - lane_index());
    }
  };
  const auto read = [&](const Row* held, float (&x)[kWidth], float (&g)[kWidth]) {
    Row{*held}.to_floats(x), Row{held[plan.item_length]}.to_floats(g);
  };
  wait_for_previous_kernel();

  for_each_item([&](int, int64_t, int64_t offset, Row* held, int vectors) {
#pragma unroll 2
    for (int i = 0; i < vectors; i += kWarpSize) {
      sm80::copy_async(held + i, static_cast<const Row*>(problem.input) + offset + i);
      sm80::copy_async(held + plan.item_length + i, static_cast<const Row*>(problem.output) + offset + i);
    }
  });
  sm80::commit_copies();
  const GroupStatistics statistics(problem.saved[group], problem.eps);

  GradientSums totals{};
  for_each_item([&](int channel, int64_t slab, int64_t, const Row* held, int vectors) {
    const Affine affine = Affine::load<T>(problem, channel);
    const ChannelMap maps[] = {statistics.map_of(affine)};
    sm80::wait_for_copies<0>();
    GradientSums sums{};
#pragma unroll 1
    for (int i = 0; i < vectors; i += kWarpSize) {
      float centred[kWidth], g[kWidth];
      read(held + i, centred, g);
      reach_norm<T, T>(problem, maps, centred, g);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums = {sums.plain + g[j], fmaf(g[j], centred[j], sums.weighted)};
    }
    sums = normalised(sums, statistics);
    totals = {fmaf(affine.weight, sums.plain, totals.plain),
              fmaf(affine.weight, sums.weighted, totals.weighted)};
    Team{kWarpSize}.sum_in_warp(sums.plain, sums.weighted);
    if (launch.of_slab && lane_index() == 0) launch.of_slab[slab * problem.channels + channel] = sums;
  });
  Team{kHeldGradientWarps * kWarpSize}.sum(totals.plain, totals.weighted);
  if (slices > 1) {
    mailbox.wait_until_all_are_open();
    if (threadIdx.x < slices) mailbox.send(of_block + slice, threadIdx.x, totals);
    mailbox.wait_for_delivery();
    totals = {};
#pragma unroll 1
    for (int i = 0; i < slices; ++i)
      totals.plain += of_block[i].plain, totals.weighted += of_block[i].weighted;
  }

  const float count = static_cast<float>(plan.group_width * problem.pixels);
  const GradientSums factors[] = {factors_of({totals.plain / count, totals.weighted / count}, statistics)};
  for_each_item([&](int channel, int64_t, int64_t offset, const Row* held, int vectors) {
    const ChannelMap maps[] = {statistics.map_of(Affine::load<T>(problem, channel))};
#pragma unroll 1
    for (int i = 0; i < vectors; i += kWarpSize) {
      float centred[kWidth], g[kWidth];
      read(held + i, centred, g);
      reach_norm<T, T>(problem, maps, centred, g);
      reach_input<T>(problem, maps, factors, centred, g,
                     [&](float (&x)[kWidth]) { Row{held[i]}.to_floats(x); });
      Row::from_floats(g).store_global(static_cast<T*>(launch.problem.grad_input) + (offset + i) * kWidth);
    }
  });
}

}  // namespace

void launch_held_backward(const GroupNormBackwardProblem& backward, const HeldGradientPlan& plan,
                          GradientSums* of_slab, const Execution& execution) {
  const GroupNormProblem& problem = backward.forward;
  const int slices = plan.slices.value();
  dispatch_type(problem.input_dtype, [&]<class T>() {
    launch<held_backward_kernel<T>>(execution,
                                    {problem.samples * problem.groups * slices,
                                     kHeldGradientWarps * kWarpSize, plan.shared_bytes(), slices},
                                    HeldLaunch{backward, plan, of_slab});
  });
}

}  // namespace fusewright
