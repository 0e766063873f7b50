// output = epilogue(A B^T), with or without a second product, for sizes whose tiles of 128 x 128 would not
// fill the card or would end too soon. float16, bfloat16, or K-major float32, which TMA rounds to TF32.
//
// A block takes one piece of K of a tile of 64 or 128 rows and columns. It has a warpgroup for each 64 rows.
// The first thread after those feeds them by TMA through a ring of slots. A slot holds 128 bytes of K as
// blocks of 64 rows, and has two mbarriers, as in block/sm90/pipeline.cuh. A second term continues K. Behind
// a barrier the sums then replace the ring, and after another tile_writer.cuh finishes them.
#include "ops/gemm/sm90/schedule.cuh"
#include "ops/gemm/tile_writer.cuh"

namespace fusewright::sm90 {
namespace {

struct SingleTileGemm {
  CUtensorMap maps_a[2];  // of each product
  CUtensorMap maps_b[2];
  GemmLaunch launch;
  SecondEpilogue second;
  bool k_major_a;
  bool k_major_b;
  bool in_cluster;
  int box_rows_a;  // fewer than 64 if the operand has no more, since TMA is slow to make up zeros
  int box_rows_b;
  int slots;
  int stages_of_first;
  int stages;  // of both products
};

struct Barriers {
  uint64_t full[kMostSingleTileSlots];
  uint64_t empty[kMostSingleTileSlots];
};

template <class T, int kTileN>
struct SingleTileBlock {
  static constexpr int kDepth = 128 / sizeof(T), kBlocksB = kTileN / 64;
  using Sums = float[kTileN / 2];

  const SingleTileGemm& gemm;
  const GemmWork& work;
  char* ring;
  Barriers& barriers;
  int blocks_a = blockDim.x > kWriterThreads ? 2 : 1;
  int first_stage = static_cast<int>(work.k) / kDepth;
  int stages = min(gemm.stages - first_stage, static_cast<int>(gemm.launch.grid.split_depth) / kDepth);

  __device__ __forceinline__ bool is_gated() const {
    return gemm.second.role == SecondProduct::Role::kFactor;
  }
  __device__ __forceinline__ int row() const { return work.tile_m * blocks_a * 64; }
  __device__ __forceinline__ int column() const { return work.tile_n * (kTileN >> is_gated()); }
  __device__ __forceinline__ int slot_bytes() const { return (kBlocksB + blocks_a) * kBlockBytes; }

  // Blocks of rows past the edge keep stale values, and their sums are never stored.
  __device__ __forceinline__ void produce() const {
    const GemmProblem& problem = gemm.launch.problem;
    const BatchCoordinates of_a(problem.batch, work.matrix, &BatchOffsets::a),
        of_b(problem.batch, work.matrix, &BatchOffsets::b);
    const bool has_second_a = blocks_a == 2 && row() + 64 < problem.m;
    const bool has_second_b = kBlocksB == 2 && (is_gated() || column() + 64 < problem.n);
    const int bytes = ((gemm.box_rows_a << has_second_a) + (gemm.box_rows_b << has_second_b)) * 128;
#pragma unroll 1
    for (int stage = first_stage, slot = 0, lap = 0; stage < first_stage + stages; ++stage) {
      const bool is_second = stage >= gemm.stages_of_first;
      const int k = (is_second ? stage - gemm.stages_of_first : stage) * kDepth;
      if (lap > 0) wait_for_phase(barriers.empty + slot, (lap - 1) & 1);
      uint64_t* full = barriers.full + slot;
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full, bytes);
      char *b = ring + slot * slot_bytes(), *a = b + kBlocksB * kBlockBytes;
      copy_operand_box(b, gemm.maps_b[is_second], gemm.k_major_b, column(), k, of_b, full);
      copy_operand_box(a, gemm.maps_a[is_second], gemm.k_major_a, row(), k, of_a, full);
      if (has_second_b)
        copy_operand_box(b + kBlockBytes, gemm.maps_b[is_second || is_gated()], gemm.k_major_b,
                         column() + (is_gated() ? 0 : 64), k, of_b, full);
      if (has_second_a)
        copy_operand_box(a + kBlockBytes, gemm.maps_a[is_second], gemm.k_major_a, row() + 64, k, of_a, full);
      if (++slot == gemm.slots) slot = 0, ++lap;
    }
  }

  template <bool kKMajorA, bool kKMajorB>
  __device__ __forceinline__ void multiply_as(Sums& sums, int consumer) const {
    const OperandBase first_b(ring), first_a(ring + (kBlocksB + consumer) * kBlockBytes);
#pragma unroll 1
    for (int stage = 0, slot = 0, lap = 0; stage < stages; ++stage) {
      const OperandBase a = first_a.plus(slot * slot_bytes()), b = first_b.plus(slot * slot_bytes());
      wait_for_phase(barriers.full + slot, lap);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        wgmma<T, kKMajorA, kKMajorB>(sums, a.descriptor<kKMajorA>(0, step), b.descriptor<kKMajorB>(0, step),
                                     stage > 0 || step > 0);
      wgmma_commit();
      wgmma_wait<0>();
      if (lane_index() == 0) arrive(barriers.empty + slot);
      if (++slot == gemm.slots) slot = 0, lap ^= 1;
    }
    pin(sums);
  }

  __device__ __forceinline__ void multiply(Sums& sums, int consumer) const {
    if constexpr (kIsFloat<T>) {
      multiply_as<true, true>(sums, consumer);
    } else if (gemm.k_major_a) {
      gemm.k_major_b ? multiply_as<true, true>(sums, consumer) : multiply_as<true, false>(sums, consumer);
    } else {
      gemm.k_major_b ? multiply_as<false, true>(sums, consumer) : multiply_as<false, false>(sums, consumer);
    }
  }

  // Starts what the epilogue reads on its way. For a warpgroup.
  __device__ __forceinline__ void prefetch_epilogue() const {
    const GemmProblem& problem = gemm.launch.problem;
    const int thread = threadIdx.x % kWarpgroupSize;
    prefetch_bias<T>(problem.epilogue, column() + thread % kTileN, problem.n);
    prefetch_bias<T>(gemm.second.epilogue, column() + thread % kTileN, problem.n);
    if (!problem.epilogue.addend || work.split > 0 ||
        thread >= min(64 * blocks_a, static_cast<int>(problem.m) - row()))
      return;
    for (int at = column(); at < min(column() + kTileN, static_cast<int>(problem.n)); at += 32)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.epilogue.addend +
                                                    (row() + thread) * problem.epilogue.addend_stride + at));
  }
};

template <class T, int kTileN>
__global__ void __launch_bounds__(kWriterThreads + kWarpSize, 2)
    single_tile_gemm_kernel(const __grid_constant__ SingleTileGemm gemm) {
  extern __shared__ __align__(1024) char ring[];
  __shared__ Barriers barriers;
  __shared__ TilePlace place;
  const GemmWork work = work_of_unit(gemm.launch, blockIdx.x);
  const SingleTileBlock<T, kTileN> block{gemm, work, ring, barriers};
  const int warpgroup = warpgroup_index();
  if (threadIdx.x < gemm.slots) {
    ptx::mbarrier_init(barriers.full + threadIdx.x, 1);
    ptx::mbarrier_init(barriers.empty + threadIdx.x, block.blocks_a * kWarpgroupSize / kWarpSize);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  if (threadIdx.x == kWarpSize) prefetch_map(gemm.maps_a[0]), prefetch_map(gemm.maps_b[0]);
  if (threadIdx.x == 2 * kWarpSize && gemm.second.role != SecondProduct::Role::kNone)
    prefetch_map(gemm.maps_a[1]), prefetch_map(gemm.maps_b[1]);
  if (threadIdx.x == 3 * kWarpSize) place = {work.offsets.output, block.row(), block.column(), work.split};
  __syncthreads();
  wait_for_previous_kernel();

  const SumTile<kTileN> tile{reinterpret_cast<float*>(ring)};
  const bool multiplies = warpgroup < block.blocks_a;
  float sums[kTileN / 2];
  if (multiplies) {
    if (warpgroup == 0) block.prefetch_epilogue();
    block.multiply(sums, warpgroup);
  } else {
    if (threadIdx.x % kWarpgroupSize == 0) block.produce();
    __syncwarp();
  }
  __syncthreads();
  if (multiplies) tile.store_atoms(sums, fresh_thread_index() / kWarpSize * 16, 0);
  __syncthreads();
  const TileWriter<T, kTileN, true> writer{gemm.launch, place, tile, block.blocks_a * 64, &gemm.second};
  gemm.in_cluster ? writer.write_in_cluster() : writer.write();
}

}  // namespace

void launch_single_tile_gemm(const GemmLaunch& described, const Plan& plan, const SecondProduct& second,
                             const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const GemmProblem& problem = described.problem;
  const int depth = 128 / element_bytes(problem.dtype),
            stages_of_first = static_cast<int>(ceil_div(problem.k, depth));
  const bool k_major_a = plan.major_a == Major::kK, k_major_b = plan.major_b == Major::kK;
  SingleTileGemm gemm{.launch = described,
                      .second = {second.role, problem.epilogue.storing_only(nullptr, second.bias)},
                      .k_major_a = k_major_a,
                      .k_major_b = k_major_b,
                      .in_cluster = plan.cluster > 1,
                      .box_rows_a = k_major_a ? clamp_to(problem.m, 64) : 64,
                      .box_rows_b = k_major_b ? clamp_to(problem.n, 64) : 64,
                      .slots = plan.slots,
                      .stages_of_first = stages_of_first,
                      .stages = stages_of_first + static_cast<int>(ceil_div(second.k, depth))};
  gemm.second.epilogue.pre_activation = second.pre_activation;
  for (int i = 0; i <= second.exists(); ++i) {
    const GemmProblem product = i == 0 ? problem : second.in_place_of(problem);
    gemm.maps_a[i] = map_matrices(product, product.a, product.m, product.k, &BatchOffsets::a, gemm.box_rows_a,
                                  {.rounds_to_tf32 = true});
    gemm.maps_b[i] = map_matrices(product, product.b, product.n, product.k, &BatchOffsets::b, gemm.box_rows_b,
                                  {.rounds_to_tf32 = true});
  }
  dispatch_type(problem.dtype, [&]<class T>() {
    dispatch_among<64, 128>(plan.tile_n, [&]<int kTileN>() {
      const int bytes =
          std::max(plan.slots * (plan.tile_m + kTileN) * 128, SumTile<kTileN>::bytes(plan.tile_m));
      launch<single_tile_gemm_kernel<T, kTileN>>(
          execution,
          {described.units(), dim3(kWriterThreads + (plan.tile_m > 64) * kWarpSize), bytes, plan.cluster},
          gemm);
    });
  });
}

}  // namespace fusewright::sm90
