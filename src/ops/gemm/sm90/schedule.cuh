// How Hopper's persistent product kernels find their tiles and their operands.
#pragma once

#include "block/sm90/pipeline.cuh"
#include "ops/gemm/sm90/plan.h"
#include "runtime/tensor_map.h"

namespace fusewright::sm90 {

struct Tile {
  GemmWork work;
  int row;
  int stages;
  uint32_t unit;
};

template <int kDepth>
__device__ __forceinline__ Tile tile_of(const GemmLaunch& launch, uint32_t unit, int rank = cluster_rank()) {
  const GemmWork work = work_of_unit(launch, unit);
  const int row = (work.tile_m * cluster_size() + rank) * kTileM;
  return {work, row, ceil_div(static_cast<int>(work.depth), kDepth), unit};
}

// Cluster c takes units c, c + clusters and so on; its blocks take neighbouring tile rows of each.
template <int kDepth = kStageDepth, class Visit>
__device__ __forceinline__ void for_each_tile(const GemmLaunch& launch, Visit visit) {
  const uint32_t units = launch.units(), clusters = ptx::get_sreg_nclusterid_x();
#pragma unroll 1
  for (uint32_t unit = ptx::get_sreg_clusterid_x(); unit < units; unit += clusters)
    visit(tile_of<kDepth>(launch, unit));
}

inline LaunchShape persistent_shape(const GemmLaunch& launch, const Plan& plan, const Device& device,
                                    int shared_bytes) {
  const int64_t clusters = std::min<int64_t>(launch.units(), device.multiprocessors / plan.cluster);
  return {clusters * plan.cluster, kThreads, shared_bytes, plan.cluster};
}

// Where one side's matrix lies along the batch axes of its tensor map. A broadcast axis has size 1 there.
struct BatchCoordinates {
  int of[kBatchAxes];

  __device__ __forceinline__ BatchCoordinates(const Batch& batch, uint32_t matrix,
                                              int64_t BatchOffsets::* side) {
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) {
      const int coordinate = axis < batch.axes ? peel(matrix, batch.sizes[axis]) : 0;
      of[axis] = batch.strides[axis].*side ? coordinate : 0;
    }
  }
};

__device__ __forceinline__ void copy_operand_box(void* target, const CUtensorMap& map, bool k_major, int row,
                                                 int k, const BatchCoordinates& batch, uint64_t* full,
                                                 bool to_pair = false) {
  copy_box(target, map, {k_major ? k : row, k_major ? row : k, batch.of[0], batch.of[1]}, full, to_pair);
}

// For a batch of matrices of `rows` by `length`, in boxes of 128 bytes by `box_lines`.
inline CUtensorMap map_matrices(const GemmProblem& problem, const Operand& operand, int64_t rows,
                                int64_t length, int64_t BatchOffsets::* side, int box_lines,
                                TensorMapOptions options = {}) {
  const bool is_k_major = major_of(operand) == Major::kK;
  TensorMapAxis axes[2 + kBatchAxes] = {
      {is_k_major ? length : rows, 1, 128 / element_bytes(problem.dtype)},
      {is_k_major ? rows : length, is_k_major ? operand.row_stride : operand.k_stride, box_lines}};
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    if (const int64_t stride = problem.batch.strides[axis].*side)
      axes[2 + axis] = {problem.batch.sizes[axis], stride};
  }
  return make_tensor_map(operand.data, problem.dtype, axes, options);
}

}  // namespace fusewright::sm90
