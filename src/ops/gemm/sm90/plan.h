// Plans for Hopper's persistent product kernels.
#pragma once

#include <optional>

#include "ops/gemm/kernels.h"

namespace fusewright::sm90 {

inline constexpr int kTileM = 128;
inline constexpr int kStageDepth = 64;
inline constexpr int kBatchAxes = 2;  // what is left of a tensor map's four dimensions

// The float32 kernel reads B from a copy that is already split: one record for each 128 rows by 64 of K.
// A record is the float16 high parts, then the low parts unless the precision is TF32, then RecordScales.
inline constexpr int kRecordRows = 128;
inline constexpr int kPlaneBytes = kRecordRows * kStageDepth * 2;

struct RecordScales {
  float unscale[kRecordRows];  // what a row's float16 parts must be multiplied by
  float loss[kRecordRows];     // a bound on the sum of what its values lost to float16's underflow
};

FUSEWRIGHT_HOST_DEVICE constexpr int record_bytes(Precision precision) {
  return (precision == Precision::kTf32 ? 1 : 2) * kPlaneBytes + sizeof(RecordScales);
}

// Two blocks of a cluster take neighbouring tile rows and share their B, so `grid.tiles_m` counts clusters.
struct Plan {
  GemmGrid grid;
  int cluster = 1;
  int tile_n = 128;
  // The float32 kernel splits the larger operand in registers, as its A. This says that it was the problem's
  // B, so the kernel computes the transpose.
  bool swaps_operands = false;
  // These three are in the problem's terms. An operand that TMA cannot read is first copied to aligned rows.
  bool copies_a = false;
  bool copies_b = false;
  int64_t scratch_bytes = 0;
};

// Larger products are cut into panels. With the partial sums of a split K, scratch memory stays below 1 GiB.
inline constexpr int64_t kMaxOperandScratch = 768 << 20;

// The layout of an operand's copy: its own major order, with each line padded to 128 bytes if it is long.
struct AlignedCopy {
  AlignedCopy(const GemmProblem& problem, const Operand& operand, int64_t rows);

  int64_t row_stride;
  int64_t k_stride;
  int64_t matrix_elements;
};

// No plan if the portable kernels are the faster ones. With `up`, for a gated product in one kernel.
std::optional<Plan> plan_gemm(const GemmProblem& problem, const Device& device,
                              const UpProjection* up = nullptr);

// The same product with the roles of A and B exchanged. The epilogue is left as it is.
GemmProblem with_operands_swapped(GemmProblem problem);

// How many different matrices one side of the batch has.
int64_t distinct_matrices(const Batch& batch, int64_t BatchOffsets::* side);

// Of the problem's B.
inline int64_t record_count(const GemmProblem& problem) {
  return distinct_matrices(problem.batch, &BatchOffsets::b) * ceil_div(problem.n, kRecordRows) *
         ceil_div(problem.k, kStageDepth);
}

void enqueue(const GemmProblem& problem, const Plan& plan, const UpProjection* up, Execution& execution);

void launch_float16_gemm(const GemmLaunch& launch, const Plan& plan, const UpProjection* up,
                         const Execution& execution);
void launch_bfloat16_gemm(const GemmLaunch& launch, const Plan& plan, const UpProjection* up,
                          const Execution& execution);

// For these two, the operands are already swapped.
void launch_split_records(const GemmProblem& problem, void* records, const Execution& execution);
void launch_float_gemm(const GemmLaunch& launch, const Plan& plan, const void* records,
                       const Execution& execution);

}  // namespace fusewright::sm90
