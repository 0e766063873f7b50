// output = epilogue(A B^T) for small or thin products, whose time is latency or one pass over the weights.
//
// A block takes a tile of 32 x 32, and its warps take turns along K, 128 bytes at a time. No warp needs
// another's operands, so they go from device memory straight to registers. Lane 4 g + t loads a patch of
// each: rows 4 g to 4 g + 3 by the t-th 16 bytes of K. mma may see rows and K in any order that both operands
// agree on, so a patch is a set of fragments as it stands, in either major order. A warp whose float32 sums
// do not all come out finite takes its turns again.
//
// The warps' sums meet in shared memory behind one barrier. If K is also split over a cluster, block r then
// receives the r-th share of the tile from every block. Both additions have a fixed order.
#include "block/cluster.cuh"
#include "block/epilogue.cuh"
#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/sm80/split/passes.cuh"
#include "block/sm90/double_mma.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kPatchesPerTurn = kRegisterFedTurnBytes / 64;
constexpr int kTileVectors = kRegisterFedTile * kRegisterFedTile / 4;

using Quad = Vector<float, 4>;

// Rows 4 g to 4 g + 3 by columns 8 t to 8 t + 7, as mma's atoms.
struct LaneSums {
  float atoms[2][4][4] = {};

  __device__ __forceinline__ float& at(int row, int column) {
    return atoms[row / 2][column % 4][row % 2 * 2 + column / 4];
  }

  __device__ __forceinline__ auto& all() { return reinterpret_cast<float (&)[32]>(atoms); }
};

// Four rows by four 32-bit words of K.
struct Patch {
  uint32_t words[4][4];
};

template <class T>
__device__ __forceinline__ void add_product(LaneSums& sums, const Patch& a, const Patch& b) {
#pragma unroll
  for (int word = 0; word < 4; word += 2) {
#pragma unroll
    for (int atom = 0; atom < 8; ++atom) {
      const int m = atom / 4, n = atom % 4;
      const uint32_t *upper = a.words[2 * m] + word, *lower = a.words[2 * m + 1] + word;
      sm80::mma<T>(sums.atoms[m][n], {upper[0], lower[0], upper[1], lower[1]}, b.words[n] + word);
    }
  }
}

// Walks one lane's patches of an operand. Its dense axis ends on a whole vector; beyond its edges are zeros.
template <class T, bool kKMajor>
class PatchLoader {
  static constexpr int kDepth = kVectorWidth<T>;
  using Line = Vector<uint32_t, kKMajor ? 4 : sizeof(T)>;

 public:
  // A patch as it was loaded. Turning it around any earlier would wait for the loads.
  struct Loaded {
    Line lines[kKMajor ? 4 : kDepth];

    __device__ __forceinline__ Patch patch() const {
      Patch patch;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = i / 4, word = i % 4;
        if constexpr (kKMajor) {
          patch.words[row][word] = lines[row].elements[word];
        } else if constexpr (kIsFloat<T>) {
          patch.words[row][word] = lines[word].elements[row];
        } else {
          patch.words[row][word] =
              __byte_perm(lines[2 * word].elements[row / 2], lines[2 * word + 1].elements[row / 2],
                          row % 2 ? 0x7632 : 0x5410);
        }
      }
      return patch;
    }
  };

  __device__ __forceinline__ PatchLoader(const T* corner, const Operand& operand, int rows)
      : first_(corner + lane_index() / 4 * 4 * operand.row_stride),
        line_stride_(kKMajor ? operand.row_stride : operand.k_stride),
        rows_(rows - lane_index() / 4 * 4) {}

  __device__ __forceinline__ void load(Loaded& loaded, int k, int depth) const {
    const T* source = first_ + (kKMajor ? fresh(k) : k * line_stride_);
    const int lines = kKMajor ? (k < depth ? rows_ : 0) : (rows_ > 0 ? depth - k : 0);
#pragma unroll
    for (int i = 0; i < (kKMajor ? 4 : kDepth); ++i, source += line_stride_) {
      loaded.lines[i] = {};
      if (i < lines) load_with_neighbours(loaded.lines[i].elements, source);
    }
  }

 private:
  const T* first_;
  int64_t line_stride_;
  int rows_;
};

// Leaves the high parts in `patch`.
template <Side kSide, class Split>
__device__ __forceinline__ Patch split_off_low(Patch& patch, Split& split) {
  Patch low;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float value = __uint_as_float(patch.words[i / 4][i % 4]);
    if constexpr (requires { split.see(value); }) split.see(value);
    const sm80::Parts parts = split.template of<kSide>(value);
    patch.words[i / 4][i % 4] = parts.high, low.words[i / 4][i % 4] = parts.low;
  }
  return low;
}

template <Arithmetic kArithmetic, class Split>
__device__ __forceinline__ void add_patches(LaneSums& sums, Patch a, Patch b, Split& split) {
  if constexpr (kArithmetic == Arithmetic::kSplitFloat32) {
    const Patch low_a = split_off_low<Side::kA>(a, split), low_b = split_off_low<Side::kB>(b, split);
    LaneSums stage;
    if (Split::kHasLow) add_product<float>(stage, low_a, b), add_product<float>(stage, a, low_b);
    add_product<float>(stage, a, b);
    split.add(sums.all(), stage.all());
  } else {
    if constexpr (kArithmetic == Arithmetic::kTf32) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        uint32_t& word = (i < 16 ? a : b).words[i / 4 % 4][i % 4];
        word = sm80::round_to_tf32(word);
      }
    }
    add_product<ElementOf<kArithmetic>>(sums, a, b);
  }
}

// A block's share of the operands.
template <class T>
struct TileOperands {
  const GemmProblem& problem;
  const T* a;
  const T* b;
  int rows;
  int columns;
  int depth;

  static constexpr int kTurn = kRegisterFedTurnBytes / sizeof(T);
  __device__ __forceinline__ int first_turn() const { return uniform_warp_index() * kTurn; }
  __device__ __forceinline__ int round() const { return blockDim.x / kWarpSize * kTurn; }
};

// Calls `add(a, b)` with the patches of this warp's turns.
template <bool kKMajorA, bool kKMajorB, class T, class Add>
__device__ __forceinline__ void for_each_patch(const TileOperands<T>& tile, Add add) {
  constexpr int kPatchDepth = tile.kTurn / kPatchesPerTurn;
  const PatchLoader<T, kKMajorA> a(tile.a, tile.problem.a, tile.rows);
  const PatchLoader<T, kKMajorB> b(tile.b, tile.problem.b, tile.columns);
  typename PatchLoader<T, kKMajorA>::Loaded of_a[kPatchesPerTurn];
  typename PatchLoader<T, kKMajorB>::Loaded of_b[kPatchesPerTurn];
  const auto load = [&](int patch, int turn) {
    const int k = turn + patch * kPatchDepth + lane_index() % 4 * kVectorWidth<T>;
    b.load(of_b[patch], k, tile.depth);
    a.load(of_a[patch], k, tile.depth);
  };
#pragma unroll
  for (int patch = 0; patch < kPatchesPerTurn; ++patch) load(patch, tile.first_turn());

#pragma unroll 1
  for (int turn = tile.first_turn(); turn < tile.depth; turn += tile.round()) {
#pragma unroll
    for (int patch = 0; patch < kPatchesPerTurn; ++patch) {
      // As a branch, this also keeps one patch's next loads ahead of the other's products.
      if (turn + patch * kPatchDepth >= tile.depth) break;
      add(of_a[patch].patch(), of_b[patch].patch());
      load(patch, turn + tile.round());
    }
  }
}

// Right for any values, in far less code than further passes. Kernels this brief pay for their size.
template <bool kKMajorA, bool kKMajorB>
__device__ __forceinline__ LaneSums sums_by_doubles(const TileOperands<float>& tile) {
  double atoms[8][4] = {};
  for_each_patch<kKMajorA, kKMajorB>(tile, [&](const Patch& a, const Patch& b) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int word = i / 8 * 2, m = i / 4 % 2 * 2, n = i % 4;
      const auto at = [&](const Patch& patch, int row, int k) -> double {
        return __uint_as_float(patch.words[row][word + k]);
      };
      sm90::mma(atoms[i % 8], {at(a, m, 0), at(a, m + 1, 0), at(a, m, 1), at(a, m + 1, 1)},
                {at(b, n, 0), at(b, n, 1)});
    }
  });
  LaneSums sums;
#pragma unroll
  for (int i = 0; i < 32; ++i) sums.all()[i] = static_cast<float>(atoms[i / 4][i % 4]);
  return sums;
}

template <Arithmetic kArithmetic, bool kKMajorA, bool kKMajorB, class T>
__device__ __forceinline__ LaneSums warp_sums(const TileOperands<T>& tile) {
  LaneSums sums;
  const auto run = [&](auto& split) {
    for_each_patch<kKMajorA, kKMajorB>(
        tile, [&](const Patch& a, const Patch& b) { add_patches<kArithmetic>(sums, a, b, split); });
  };
  sm80::LiftedSplit lifted;
  run(lifted);
  if constexpr (kArithmetic == Arithmetic::kSplitFloat32) {
    const auto any = [](bool flag) { return __any_sync(kAllLanes, flag); };
#if __CUDA_ARCH__ == 900  // most other cards are slow at float64
    if (any(sm80::has_open_sum(sums.all()))) return sums_by_doubles<kKMajorA, kKMajorB>(tile);
#else
    sm80::settle_open_sums(sums.all(), lifted, any, run);
#endif
  }
  return sums;
}

// The `count` vectors from `first` on, `stride` apart.
__device__ __forceinline__ Quad sum_of(const Quad* first, int stride, int count) {
  Quad total = *first;
#pragma unroll 4
  for (int piece = 1; piece < count; ++piece) {
    const Quad next = first[piece * stride];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.elements[i] += next.elements[i];
  }
  return total;
}

constexpr int blocks_per_sm(Arithmetic arithmetic, [[maybe_unused]] bool turns_both_operands) {
#if __CUDA_ARCH__ != 900
  if (turns_both_operands) return 1;  // with two, it spills
#endif
  return register_fed_warps_per_sm(arithmetic) * kWarpSize / kRegisterFedMaxThreads;
}

template <Arithmetic kArithmetic, bool kKMajorA, bool kKMajorB>
__global__ void __launch_bounds__(kRegisterFedMaxThreads, blocks_per_sm(kArithmetic, !kKMajorA && !kKMajorB))
    register_fed_gemm_kernel(const __grid_constant__ GemmLaunch launch, bool in_cluster) {
  using T = ElementOf<kArithmetic>;
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  __shared__ TilePlace shared_place;
  Quad* of_warps = reinterpret_cast<Quad*>(memory);
  const int warps = blockDim.x / kWarpSize;
  Quad* of_blocks = of_warps + warps * kTileVectors;
  if (in_cluster) mailbox.open(kTileVectors * sizeof(Quad));

  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t row = work.tile_m * kRegisterFedTile, column = work.tile_n * kRegisterFedTile;
  const TileOperands<T> tile{problem,
                             corner_of<T>(problem.a, work.offsets.a, row, work.k),
                             corner_of<T>(problem.b, work.offsets.b, column, work.k),
                             clamp_to(problem.m - row, kRegisterFedTile),
                             clamp_to(problem.n - column, kRegisterFedTile),
                             static_cast<int>(work.depth)};
  if (threadIdx.x == 0) shared_place = {work.offsets.output, row, column, work.split};
  wait_for_previous_kernel();

  prefetch_bias<T>(problem.epilogue, column + lane_index(), problem.n);
  LaneSums sums = warp_sums<kArithmetic, kKMajorA, kKMajorB>(tile);

  const auto swizzled = [](int vector) { return vector ^ (vector / 32 % 2); };  // against bank conflicts
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int own_row = i / 2, first = i % 2 * 4;
    of_warps[warp_index() * kTileVectors +
             swizzled(lane_index() / 4 * 32 + own_row * 8 + lane_index() % 4 * 2 + i % 2)] = {
        sums.at(own_row, first), sums.at(own_row, first + 1), sums.at(own_row, first + 2),
        sums.at(own_row, first + 3)};
  }
  __syncthreads();

  const TilePlace place = shared_place;
  const ColumnWriter<T, 4> writer(problem.epilogue, place.column + threadIdx.x % 8 * 4, problem.n);
  const int share = in_cluster ? kTileVectors / launch.grid.splits : kTileVectors;
  if (in_cluster) {
    mailbox.wait_until_all_are_open();
    for (int vector = threadIdx.x; vector < kTileVectors; vector += blockDim.x) {
      mailbox.send(of_blocks + place.split * share + vector % share, vector / share,
                   sum_of(of_warps + swizzled(vector), kTileVectors, warps));
    }
    mailbox.wait_for_delivery();
  }
#pragma unroll 1
  for (int vector = threadIdx.x; vector < share; vector += blockDim.x) {
    const int own_row = (in_cluster ? place.split * share + vector : vector) / 8;
    if (place.row + own_row >= problem.m) break;
    Quad total = in_cluster ? sum_of(of_blocks + vector, share, launch.grid.splits)
                            : sum_of(of_warps + swizzled(vector), kTileVectors, warps);
    writer.write_row(place.matrix_offset, place.row + own_row, total.elements);
  }
}

}  // namespace

void launch_register_fed_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  const int tiles_in_memory = plan.threads / kWarpSize + plan.in_cluster;
  const LaunchShape shape{gemm.units(), dim3(plan.threads),
                          tiles_in_memory * kTileVectors * int{sizeof(Quad)},
                          plan.in_cluster ? plan.grid.splits : 1};
  dispatch_arithmetic(arithmetic_for(gemm.problem.dtype, gemm.problem.precision),
                      [&]<Arithmetic kArithmetic>() {
                        dispatch_bool(plan.a.major == Major::kK, [&]<bool kKMajorA>() {
                          dispatch_bool(plan.b.major == Major::kK, [&]<bool kKMajorB>() {
                            launch<register_fed_gemm_kernel<kArithmetic, kKMajorA, kKMajorB>>(
                                execution, shape, gemm, plan.in_cluster);
                          });
                        });
                      });
}

}  // namespace fusewright
