// Lays out, for each round of the resident convolution, its weights as wgmma reads them and then its columns'
// parameters. A warp writes one chunk of each of a tile's 32 columns.
#include "ops/conv/sm90/chunks.cuh"
#include "ops/conv/sm90/resident.cuh"
#include "ops/group_norm/channel_map.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kPackThreads = 128;

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    round_packing_kernel(const __grid_constant__ ResidentLaunch launch) {
  const ConvProblem& problem = launch.problem;
  const ResidentPlan& plan = launch.plan;
  uint32_t round = blockIdx.x * (kPackThreads / kWarpSize) + warp_index();
  const int position = peel(round, 2 * plan.steps), tile = peel(round, plan.column_tiles);
  uint32_t shift_y = position;
  const int chunk = peel(shift_y, plan.chunks), shift = shift_y, shift_x = peel(shift_y, plan.shifts_x);
  const int row = lane_index(), in_tile = row / 8 * 8 + row % 2 * 4 + row % 8 / 2;  // row of wgmma's B
  const Column column(plan, tile * kUnitColumns + in_tile);
  const bool exists = column.channel < plan.round_channels && shift < plan.shifts;
  const int channel = exists ? round * plan.round_channels + column.channel : problem.out_channels;
  char* packed = launch.packed + int64_t{round} * plan.round_bytes;
  wait_for_previous_kernel();

  auto& parameters = reinterpret_cast<ColumnParameters*>(packed + plan.weight_bytes)[tile];
  if (position == 0) {
    const Affine affine = exists ? Affine::load<T>(launch.norm, channel) : Affine{};
    const int at = table_position(in_tile);
    parameters.bias[at] = exists ? load_channel<T>(problem.epilogue.bias, channel, 0.0f) : 0.0f;
    parameters.norm_weight[at] = affine.weight, parameters.norm_bias[at] = affine.bias;
  }
  const bool is_tiny =
      kTiny & put<BitsOf<T>>(weight_chunk<BitsOf<T>>(problem, 0, chunk * kVectorWidth<T>, channel, 0,
                                                     tap_at_shift(problem.y, column.phase_y, shift_y),
                                                     tap_at_shift(problem.x, column.phase_x, shift_x)),
                             reinterpret_cast<Chunk*>(packed) +
                                 (tile * 2 * plan.steps + position) * plan.parts * kUnitColumns + row,
                             plan.parts, kUnitColumns, true);
  if (const bool any = __any_sync(kAllLanes, is_tiny); lane_index() == 0) parameters.is_tiny[position] = any;
}

}  // namespace

void launch_round_packing(const ResidentLaunch& resident, const Execution& execution) {
  const ResidentPlan& plan = resident.plan;
  const int64_t warps = int64_t{plan.rounds} * plan.column_tiles * 2 * plan.steps;
  dispatch_type(resident.problem.dtype, [&]<class T>() {
    launch<round_packing_kernel<T>>(execution, {warps * kWarpSize / kPackThreads, kPackThreads}, resident);
  });
}

}  // namespace fusewright::sm90
