// What the resident convolution shares with the kernel that packs its weights.
#pragma once

#include "ops/conv/sm90/resident.h"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {

struct ResidentLaunch {
  ConvProblem problem;
  GroupNormProblem norm;
  bool normalizes;
  bool reads_chunks;
  ResidentPlan plan;
  char* packed;
};

struct Column {
  int phase_x;
  int phase_y;
  int channel;  // within the round

  __device__ __forceinline__ Column(const ResidentPlan& plan, uint32_t column) {
    phase_x = peel(column, plan.phases_x), phase_y = peel(column, plan.phases_y), channel = column;
  }
};

// Sum i of a lane has its row's pixel and its j-th column. Tables keep a lane's eight columns together.
__device__ __forceinline__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int i) { return i / 4 * 2 + i % 2; }
__device__ __forceinline__ int table_position(int column) { return column % 4 * 8 + column / 4; }

void launch_round_packing(const ResidentLaunch& resident, const Execution& execution);

}  // namespace fusewright::sm90
