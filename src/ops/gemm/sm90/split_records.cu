// Splits float32 operands, with any strides, into the records that the float32 kernel reads (plan.h).
//
// A block takes 4096 values: some rows of one record. It loads them along whichever axis is denser into
// shared memory; after one barrier, neighbouring lanes share a row and each splits 8 values into 16-byte
// chunks. The chunks go where the 128-byte swizzle wants them, so the kernel fetches a record by plain bulk
// copies. Beyond the operand's edges are zeros. A's rows are stored in the order of
// block/sm90/split/sums.cuh. The blocks also empty that kernel's queue.
#include "block/reduce.cuh"
#include "block/sm90/split/sums.cuh"
#include "block/vector.cuh"
#include "ops/gemm/sm90/plan.h"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kSplitThreads = 256;
constexpr int kBlockValues = 4096;

struct Source {
  Operand operand;
  int64_t rows;
  int64_t BatchOffsets::* side;
  Record* records;
  Divisor tile_rows;
};

struct Split {
  Source sources[2];  // A, then B
  uint32_t blocks_of_a;
  int64_t k;
  Divisor stages;
  Batch batch;
  uint64_t* queue;
  int64_t words_of_queue;
};

template <Precision kPrecision>
__global__ void __launch_bounds__(kSplitThreads) split_records_kernel(const __grid_constant__ Split split) {
  constexpr int kDepth = record_depth(kPrecision), kRows = kBlockValues / kDepth, kChunks = kDepth / 8;
  __shared__ float tile[kRows][kDepth + 1];
  const bool is_a = blockIdx.x < split.blocks_of_a;
  const Source& from = split.sources[!is_a];
  const Operand& operand = from.operand;
  uint32_t matrix = blockIdx.x - (is_a ? 0 : split.blocks_of_a);
  const int first_row = peel(matrix, kRecordRows / kRows) * kRows;  // within the record
  Record& record = from.records[matrix];
  const int64_t k = int64_t{peel(matrix, split.stages)} * kDepth;
  const int64_t row = int64_t{peel(matrix, from.tile_rows)} * kRecordRows + first_row;
  const float* source = corner_of<float>(operand, 0, row, k);
#pragma unroll 1
  for (int axis = 0; axis < split.batch.axes; ++axis) {
    const int64_t stride = split.batch.strides[axis].*from.side;
    if (stride) source += peel(matrix, split.batch.sizes[axis]) * stride;
  }

  const bool k_major = major_of(operand) == Major::kK;
  const int rows = clamp_to(from.rows - row, kRows), depth = clamp_to(split.k - k, kDepth);
  const int position = k_major ? threadIdx.x % kDepth : threadIdx.x % kRows,
            first_line = k_major ? threadIdx.x / kDepth : threadIdx.x / kRows;
  const int lines_of_pass = kSplitThreads / (k_major ? kDepth : kRows);
  const int lines = position < (k_major ? depth : rows) ? (k_major ? rows : depth) : 0;
  const int64_t line_stride = k_major ? operand.row_stride : operand.k_stride;
  source += position * (k_major ? operand.k_stride : operand.row_stride) + first_line * line_stride;
  wait_for_previous_kernel();

  float loaded[kBlockValues / kSplitThreads];
#pragma unroll
  for (int i = 0; i < kBlockValues / kSplitThreads; ++i, source += lines_of_pass * line_stride) {
    loaded[i] = first_line + i * lines_of_pass < lines ? *source : 0.0f;
  }
#pragma unroll
  for (int i = 0; i < kBlockValues / kSplitThreads; ++i) {
    const int line = first_line + i * lines_of_pass;
    (k_major ? tile[line][position] : tile[position][line]) = loaded[i];
  }
#pragma unroll 1
  for (int64_t word = int64_t{blockIdx.x} * kSplitThreads + threadIdx.x; word < split.words_of_queue;
       word += int64_t{gridDim.x} * kSplitThreads)
    split.queue[word] = 0;
  __syncthreads();

  const int chunk = threadIdx.x % kChunks;
#pragma unroll
  for (int pass = 0; pass < kRows * kChunks / kSplitThreads; ++pass) {
    const int own_row = threadIdx.x / kChunks + pass * kSplitThreads / kChunks;
    float values[8], largest = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = larger_magnitude(largest, values[i] = tile[own_row][8 * chunk + i]);
#pragma unroll
    for (int distance = 1; distance < kChunks; distance *= 2)
      largest = larger_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    const auto scale = HalfSplit<kPrecision>::taming(values, largest);

    Vector<uint32_t, 4> high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scale.split(values[2 * i], values[2 * i + 1], high.elements[i], low.elements[i]);
    const int line = is_a ? own_row / 16 * 16 + own_row % 16 / 2 + own_row % 2 * 8 : own_row;
    char* target = record.planes[chunk / 8] + (first_row + line) * 128 + (chunk ^ line) % 8 * 16;
    high.store(reinterpret_cast<uint32_t*>(target));
    if constexpr (scale.kHasLow) low.store(reinterpret_cast<uint32_t*>(target + kPlaneBytes));

    Loss loss = scale.loss_of(values);
    if (__any_sync(kAllLanes, loss.amount != 0.0f)) {
#pragma unroll
      for (int distance = 1; distance < kChunks; distance *= 2) {
        loss.amount += __shfl_xor_sync(kAllLanes, loss.amount, distance);
        loss.flags |= __shfl_xor_sync(kAllLanes, loss.flags, distance);
      }
    }
    if (chunk == 0) {
      const int position = first_row + (is_a ? own_row : scale_position(own_row));
      record.scales.unscale[position] = scale.unscale();
      record.scales.loss[position] = loss.packed();
    }
  }
}

}  // namespace

void launch_split_records(const GemmProblem& problem, const Records& records, const Execution& execution) {
  const int depth = record_depth(problem.precision), blocks_of_record = kRecordRows * depth / kBlockValues;
  const int64_t blocks_of_a =
      records.of_a ? record_count(problem, problem.m, &BatchOffsets::a) * blocks_of_record : 0;
  const int64_t blocks = blocks_of_a + record_count(problem, problem.n, &BatchOffsets::b) * blocks_of_record;
  const Split split{
      {{problem.a, problem.m, &BatchOffsets::a, records.of_a, ceil_div(problem.m, kRecordRows)},
       {problem.b, problem.n, &BatchOffsets::b, records.of_b, ceil_div(problem.n, kRecordRows)}},
      static_cast<uint32_t>(blocks_of_a),
      problem.k,
      ceil_div(problem.k, depth),
      problem.batch,
      reinterpret_cast<uint64_t*>(records.deferred),
      records.words_of_queue};
  dispatch_bool(problem.precision == Precision::kTf32, [&]<bool kIsTf32>() {
    launch<split_records_kernel<kIsTf32 ? Precision::kTf32 : Precision::kFloat32>>(
        execution, {blocks, kSplitThreads}, split);
  });
}

}  // namespace fusewright::sm90
