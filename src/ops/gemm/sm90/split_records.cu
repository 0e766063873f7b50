// Splits float32 operands, with any strides, into the records that the float32 kernel reads (plan.h).
//
// A block takes 32 rows of a run: 512 of K. A warp takes a row, and each lane splits 8 values at a time into
// 16-byte chunks. These go where the 128-byte swizzle wants them, so the kernel fetches a record by plain
// bulk copies. An operand that is not K-major is first turned round in shared memory, behind a barrier.
// Another comes before the scales are written, in whole lines. Beyond the operand's edges are zeros. A's rows
// are stored in the order of block/sm90/split/sums.cuh. The stages of a row of B share the run's scale, but
// for those that it would cost much range. The blocks also empty that kernel's queue.
#include "block/reduce.cuh"
#include "block/sm90/split/sums.cuh"
#include "block/vector.cuh"
#include "ops/gemm/sm90/plan.h"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kRows = 32, kSplitThreads = 512, kWarps = kSplitThreads / kWarpSize;
constexpr int kRunDepth = 512, kPasses = kRunDepth / (8 * kWarpSize);
constexpr float kLeastShareOfRun = 0x1p-6f;  // for a stage's largest value

struct Source {
  Operand operand;
  int64_t rows;
  int64_t BatchOffsets::* side;
  Record* records;
  Divisor tile_rows;
  Vectors vectors;
};

struct Split {
  Source sources[2];  // A, then B
  uint32_t blocks_of_a;
  int64_t k;
  int stages;
  Divisor runs;
  Batch batch;
  uint64_t* queue;
  int64_t words_of_queue;
};

// A line has one k of all rows. The swizzle spreads the lanes, which read 8 of K apart, over the banks.
struct RunTile {
  float lines[kRunDepth][kRows];

  __device__ __forceinline__ float* at(int row, unsigned k) { return lines[k] + (row ^ k / 8 % 8 * 4); }
};

using RunScales = float[kRunDepth / kStageDepth][2][kRows];  // a block's part of each RecordScales

template <int kWidth>
__device__ __forceinline__ void turn_round(RunTile& tile, const Operand& operand, const float* corner,
                                           int rows, int depth) {
  constexpr int kOfLine = kRows / kWidth, kApart = kSplitThreads / kOfLine;
  const int row = threadIdx.x % kOfLine * kWidth, first = threadIdx.x / kOfLine;
  const float* source = corner + row * operand.row_stride + first * operand.k_stride;
#pragma unroll 8
  for (int k = first; k < first + kRunDepth; k += kApart, source += kApart * operand.k_stride)
    (kWidth == 4 ? sm80::copy_async_16 : sm80::copy_async_4)(tile.at(row, k), source,
                                                             row < rows && k < depth ? 4 * kWidth : 0);
  sm80::commit_copies(), sm80::wait_for_copies<0>();
  __syncthreads();
}

__device__ __forceinline__ void load_row(float (&values)[kPasses][8], const Source& from, const float* row,
                                         int depth) {
#pragma unroll
  for (int i = 0; i < kPasses * 8; i += 4) {
    const int k = (i / 8 * kWarpSize + lane_index()) * 8 + i % 8;
    const Chunk chunk = from.vectors != Vectors::kAlongK
                            ? gather(reinterpret_cast<const uint32_t*>(row + k * from.operand.k_stride),
                                     from.operand.k_stride, depth - k)
                        : k < depth ? *reinterpret_cast<const Chunk*>(row + k)
                                    : Chunk{};
    reinterpret_cast<const Vector<float, 4>&>(chunk).to_floats(values[i / 8] + i % 8);
  }
}

// By a whole warp. `row` is in the records, of which `stages` exist.
template <Precision kPrecision>
__device__ __forceinline__ void split_row(float (&values)[kPasses][8], Record* records, RunScales& scales,
                                          int stages, int row, bool is_a) {
  using Scale = HalfSplit<kPrecision>;
  constexpr int kChunks = record_depth(kPrecision) / 8;
  float largest[kPasses] = {}, of_run = 0.0f;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    for (const float value : values[pass]) largest[pass] = larger_magnitude(largest[pass], value);
#pragma unroll
    for (int distance = 1; distance < kChunks; distance *= 2)
      largest[pass] = larger_magnitude(largest[pass], __shfl_xor_sync(kAllLanes, largest[pass], distance));
    of_run = larger_magnitude(of_run, largest[pass]);
  }
  of_run = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(of_run)));

  const int chunk = lane_index() % kChunks, line = is_a ? row / 16 * 16 + row % 16 / 2 + row % 2 * 8 : row;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass * kWarpSize / kChunks >= stages) continue;
    const bool joins_run = !is_a && of_run < INFINITY && largest[pass] > kLeastShareOfRun * of_run;
    const Scale scale = Scale::taming(values[pass], joins_run ? of_run : largest[pass]);
    Loss loss = scale.loss_of(values[pass]);
    if (__any_sync(kAllLanes, loss.amount != 0.0f)) {
#pragma unroll
      for (int distance = 1; distance < kChunks; distance *= 2) {
        loss.amount += __shfl_xor_sync(kAllLanes, loss.amount, distance);
        loss.flags |= __shfl_xor_sync(kAllLanes, loss.flags, distance);
      }
    }

    const int stage = (pass * kWarpSize + lane_index()) / kChunks;
    if (stage >= stages) continue;
    Chunk high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scale.split(values[pass][2 * i], values[pass][2 * i + 1], high.elements[i], low.elements[i]);
    char* target = records[stage].planes[chunk / 8] + line * 128 + (chunk ^ line) % 8 * 16;
    high.store_global(reinterpret_cast<uint32_t*>(target));
    if constexpr (Scale::kHasLow) low.store_global(reinterpret_cast<uint32_t*>(target + kPlaneBytes));
    if (chunk == 0) {
      const int position = is_a ? row : scale_position(row);
      scales[stage][0][position % kRows] = scale.unscale();
      scales[stage][1][position % kRows] = loss.packed();
    }
  }
}

template <Precision kPrecision>
__global__ void __launch_bounds__(kSplitThreads, 3)
    split_records_kernel(const __grid_constant__ Split split) {
  constexpr int kStagesOfRun = kRunDepth / record_depth(kPrecision);
  extern __shared__ __align__(16) char memory[];
  auto& tile = *reinterpret_cast<RunTile*>(memory);
  __shared__ RunScales scales;
  const bool is_a = blockIdx.x < split.blocks_of_a;
  const Source& from = split.sources[!is_a];
  uint32_t matrix = blockIdx.x - (is_a ? 0 : split.blocks_of_a);
  const int first_row = peel(matrix, kRecordRows / kRows) * kRows;  // within the records
  const int run = peel(matrix, split.runs);
  Record* records = from.records + int64_t{matrix} * split.stages + run * kStagesOfRun;
  const int64_t row = int64_t{peel(matrix, from.tile_rows)} * kRecordRows + first_row,
                k = int64_t{run} * kRunDepth;
  const float* corner = corner_of<float>(from.operand, 0, row, k);
#pragma unroll 1
  for (int axis = 0; axis < split.batch.axes; ++axis) {
    const int64_t stride = split.batch.strides[axis].*from.side;
    if (stride) corner += peel(matrix, split.batch.sizes[axis]) * stride;
  }
  wait_for_previous_kernel();

  const int rows = clamp_to(from.rows - row, kRows), depth = clamp_to(split.k - k, kRunDepth),
            stages = min(split.stages - run * kStagesOfRun, kStagesOfRun);
  const bool is_turned = major_of(from.operand) != Major::kK;
  if (is_turned)
    from.vectors == Vectors::kAcrossLines ? turn_round<4>(tile, from.operand, corner, rows, depth)
                                          : turn_round<1>(tile, from.operand, corner, rows, depth);
#pragma unroll 1
  for (int own_row = warp_index(); own_row < kRows; own_row += kWarps) {
    float values[kPasses][8];
    if (is_turned) {
#pragma unroll
      for (int i = 0; i < kPasses * 8; ++i)
        values[i / 8][i % 8] = tile.at(own_row, (i / 8 * kWarpSize + lane_index()) * 8)[i % 8 * kRows];
    } else {
      load_row(values, from, corner + own_row * from.operand.row_stride, own_row < rows ? depth : 0);
    }
    split_row<kPrecision>(values, records, scales, stages, first_row + own_row, is_a);
  }
#pragma unroll 1
  for (int64_t word = int64_t{blockIdx.x} * kSplitThreads + threadIdx.x; word < split.words_of_queue;
       word += int64_t{gridDim.x} * kSplitThreads)
    split.queue[word] = 0;
  __syncthreads();
  if (const int stage = warp_index(); stage < stages) {
    const float unscale = scales[stage][0][lane_index()], loss = scales[stage][1][lane_index()];
    const bool continues =
        stage + 1 < stages && __all_sync(kAllLanes, unscale == scales[stage + 1][0][lane_index()]);
    records[stage].scales.unscale[first_row + lane_index()] = unscale;
    records[stage].scales.loss[first_row + lane_index()] = continues ? loss : -loss;
  }
}

}  // namespace

void launch_split_records(const GemmProblem& problem, const Records& records, const Execution& execution) {
  const int stages = ceil_div(problem.k, record_depth(problem.precision)),
            runs = ceil_div(problem.k, kRunDepth);
  const auto blocks_for = [&](int64_t rows, int64_t BatchOffsets::* side) {
    return record_count(problem, rows, side) / stages * runs * (kRecordRows / kRows);
  };
  const int64_t blocks_of_a = records.of_a ? blocks_for(problem.m, &BatchOffsets::a) : 0;
  const auto [of_a, of_b] = vector_reads(problem);
  const Split split{
      {{problem.a, problem.m, &BatchOffsets::a, records.of_a, ceil_div(problem.m, kRecordRows), of_a},
       {problem.b, problem.n, &BatchOffsets::b, records.of_b, ceil_div(problem.n, kRecordRows), of_b}},
      static_cast<uint32_t>(blocks_of_a),
      problem.k,
      stages,
      runs,
      problem.batch,
      reinterpret_cast<uint64_t*>(records.deferred),
      records.words_of_queue};
  const bool turns = (records.of_a && major_of(problem.a) != Major::kK) || major_of(problem.b) != Major::kK;
  const int64_t blocks = blocks_of_a + blocks_for(problem.n, &BatchOffsets::b);
  const int bytes = std::max<int>(turns * sizeof(RunTile), bytes_that_spread(blocks, 1, execution.device()));
  dispatch_bool(problem.precision == Precision::kTf32, [&]<bool kIsTf32>() {
    launch<split_records_kernel<kIsTf32 ? Precision::kTf32 : Precision::kFloat32>>(
        execution, {blocks, kSplitThreads, bytes}, split);
  });
}

}  // namespace fusewright::sm90
