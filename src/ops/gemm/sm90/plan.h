// Plans for Hopper's product kernels.
#pragma once

#include "block/sm90/work_queue.h"
#include "ops/gemm/aligned_copy.h"
#include "ops/gemm/kernels.h"

namespace fusewright::sm90 {

inline constexpr int kTileM = 128;
inline constexpr int kStageDepth = 64;
inline constexpr int kBatchAxes = 2;  // what is left of a tensor map's four dimensions

// The float32 kernel reads B, and A too if many tiles share it, from a copy that is already split: one record
// for each 128 rows and each stage. A record is two float16 planes of 64 of K, then RecordScales. The planes
// are the high and the low parts or, at TF32 precision, the high parts of a stage that is twice as deep.
inline constexpr int kRecordRows = 128;
inline constexpr int kPlaneBytes = kRecordRows * kStageDepth * 2;

FUSEWRIGHT_HOST_DEVICE constexpr int record_depth(Precision precision) {
  return precision == Precision::kTf32 ? 2 * kStageDepth : kStageDepth;
}

struct RecordScales {
  float unscale[kRecordRows];  // what a row's float16 parts must be multiplied by
  // A packed Loss (block/sm90/split/half_parts.cuh). It is negative in each quarter of the rows of which one
  // may have another unscale in the next record.
  float loss[kRecordRows];
};

struct Record {
  char planes[2][kPlaneBytes];
  RecordScales scales;
};

// What happens to an operand before the product. One that TMA cannot read is copied to aligned rows.
enum class Preparation { kNone, kCopy, kSplit };

inline constexpr int kMostSingleTileSlots = 12;

inline constexpr int kInlineStageDepth = 32;
constexpr int inline_slot_bytes(int rows, int columns) {
  return 2 * (rows + columns) * kInlineStageDepth * sizeof(float);
}

enum class Kernel {
  // Two blocks of a cluster take neighbouring tile rows and share their B, so `grid.tiles_m` counts clusters.
  kPersistent,
  // These give each unit a block, and a cluster has the pieces of one tile's K.
  kSingleTile,
  kInlineSplit,
};

struct Plan {
  Kernel kernel = Kernel::kPersistent;
  GemmGrid grid;
  int cluster = 1;
  int tile_m = kTileM;
  int tile_n = 128;
  int slots = 0;                       // unless the kernel is persistent
  Preparation a = Preparation::kNone;  // of the problem's A
  Preparation b = Preparation::kNone;
  Preparation second_a = Preparation::kNone;
  Preparation second_b = Preparation::kNone;
  Major major_a = Major::kK;  // of copies
  Major major_b = Major::kK;
  Precision precision = Precision::kFloat32;  // persistent, TF32 needs both operands split
  bool halves_stages = false;  // float32 adds to its running sums every 32 of K; needs both operands split
  int64_t scratch_bytes = 0;

  bool needs_partials() const { return grid.splits > 1 && (kernel == Kernel::kPersistent || cluster == 1); }

  // The float32 kernel can split only its A in registers. If that is the problem's B, it computes the
  // transpose.
  bool swaps_operands() const { return a == Preparation::kSplit && b != Preparation::kSplit; }
};

// Larger products are cut into panels. With the partial sums of a split K, scratch memory stays below 1 GiB.
inline constexpr int64_t kMaxOperandScratch = 768 << 20;

// None if these kernels cannot take the problem and the second product at once.
Choice<Plan> plan_gemm(const GemmProblem& problem, const Device& device, const SecondProduct& second = {});

// Whether the epilogue reads only a bias, and its rows are aligned 16-byte vectors of the operands' type.
bool writes_whole_vectors(const GemmProblem& problem);

inline int64_t record_count(const GemmProblem& problem, int64_t rows, int64_t BatchOffsets::* side) {
  return distinct_matrices(problem.batch, side) * ceil_div(rows, kRecordRows) *
         ceil_div(problem.k, record_depth(problem.precision));
}

struct Records {
  Record* of_a = nullptr;  // null if the kernel splits A itself
  Record* of_b = nullptr;
  WorkQueue* deferred = nullptr;  // tiles for the second route
  int64_t words_of_queue = 0;
};

struct VectorReads {
  Vectors of_a;
  Vectors of_b;
};

VectorReads vector_reads(const GemmProblem& problem);

// The float32 operands of some rows and columns of a unit.
struct UnitLines {
  Lines a;
  Lines b;
  int depth;
};

FUSEWRIGHT_HOST_DEVICE inline UnitLines lines_of(const GemmProblem& problem, const GemmWork& work,
                                                 int64_t row, int rows, int64_t column, int columns,
                                                 VectorReads reads = {}) {
  return {{problem.a, corner_of<float>(problem.a, work.offsets.a, row, work.k),
           clamp_to(problem.m - row, rows), reads.of_a},
          {problem.b, corner_of<float>(problem.b, work.offsets.b, column, work.k),
           clamp_to(problem.n - column, columns), reads.of_b},
          static_cast<int>(work.depth)};
}

void enqueue(const GemmProblem& problem, const Plan& plan, const SecondProduct& second, Execution& execution);

void launch_single_tile_gemm(const GemmLaunch& launch, const Plan& plan, const SecondProduct& second,
                             const Execution& execution);

void launch_inline_split_gemm(const GemmLaunch& launch, const Plan& plan, const Execution& execution);

void launch_float16_gemm(const GemmLaunch& launch, const Plan& plan, const SecondProduct& up,
                         const Execution& execution);
void launch_bfloat16_gemm(const GemmLaunch& launch, const Plan& plan, const SecondProduct& up,
                          const Execution& execution);

// For these two, the operands are already swapped.
void launch_split_records(const GemmProblem& problem, const Records& records, const Execution& execution);
void launch_float_gemm(const GemmLaunch& launch, const Plan& plan, const Records& records,
                       const Execution& execution);

}  // namespace fusewright::sm90
