#pragma once

#include <algorithm>

#include "block/sm80/shapes.h"
#include "ops/gemm/problem.h"
#include "planner/choice.h"

namespace fusewright {

enum class GemmKernel {
  kDot,          // a few rows by a K-major B, on the ordinary float32 units
  kAxpy,         // the same by a row-major B
  kRegisterFed,  // small or thin products: tensor cores fed straight from device memory
  kTiled,        // the portable tensor-core main loop
  kFma,          // a short K in float32, on the ordinary units
};

struct OperandLayout {
  Major major = Major::kK;
  bool in_chunks = false;  // every line of every matrix is dense and starts on a 16-byte boundary
  bool in_words = false;   // or is at least whole, aligned 4-byte words
};

inline constexpr int kMostFewRows = 32;  // also for the axpy kernel

// The dot kernel's block covers this many outputs: 2, 4 or 8 rows of them.
inline constexpr int kDotSums = 16;
inline constexpr int kDotMaxThreads = 512;
inline constexpr int kDotSpread = 4;  // elements that a thread loads at once, where vectors are not aligned

// The axpy kernel's tile has 2 or 8 rows. Its warps take turns along K.
inline constexpr int kAxpyColumns = 128;
inline constexpr int kAxpyWarps = 8;
inline constexpr int kAxpyTurn = 8;

// The register-fed kernel's tile is square. Its warps take turns of this many bytes along K.
inline constexpr int kRegisterFedTile = 32;
inline constexpr int kRegisterFedTurnBytes = 128;
inline constexpr int kRegisterFedMaxThreads = 256;

// As many as its registers allow.
constexpr int register_fed_warps_per_sm(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kSplitFloat32 || arithmetic == Arithmetic::kTf32 ? 8 : 16;
}

inline constexpr int kFmaThreads = 256;

constexpr int fma_blocks_per_sm(int rows_of_thread) { return rows_of_thread == 2 ? 5 : 3; }

// The FMA kernel's threads form lines of `lanes()`, and each takes four columns of a few rows.
struct FmaTile {
  int rows_of_thread;  // 2 or 8
  int lane_bits;

  FUSEWRIGHT_HOST_DEVICE int lanes() const { return 1 << lane_bits; }
  FUSEWRIGHT_HOST_DEVICE int rows() const { return (kFmaThreads >> lane_bits) * rows_of_thread; }
  FUSEWRIGHT_HOST_DEVICE int columns() const { return 4 * lanes(); }

  // Shared memory has a line of both operands' rows for each of K, padded against bank conflicts.
  FUSEWRIGHT_HOST_DEVICE int stride() const { return rows() + columns() + 4; }
  int shared_bytes(int64_t depth) const { return static_cast<int>(depth * stride() * sizeof(float)); }
};

OperandLayout layout_of(const GemmProblem& problem, const Operand& operand, int64_t rows,
                        int64_t BatchOffsets::* side);

// How many pieces K should have at least, so that the roundings of one long float32 sum do not pile up.
int64_t pieces_for_accuracy(const GemmProblem& problem);

// A product cut into units of work: tiles of the output, times `splits` pieces of K.
struct GemmGrid {
  int64_t tiles_m = 0;
  int64_t tiles_n = 0;
  int splits = 1;
  int64_t split_depth = 0;

  // Cuts K into at most `wanted` pieces that are whole multiples of `grain`.
  void split_k(int64_t k, int64_t wanted, int grain);

  FUSEWRIGHT_HOST_DEVICE int64_t units(int64_t matrices) const {
    return tiles_m * tiles_n * splits * matrices;
  }
};

// The block of a kernel, as far as its time depends on that.
struct Tiling {
  CostClass kernel;
  int rows;
  int columns;
  int step;  // of K
  int resident = 1;
  double awkwardness_a = 0;  // weights for Work::awkward_bytes
  double awkwardness_b = 0;
};

// `second` lengthens K, or doubles the columns.
Work work_of(const GemmProblem& problem, const SecondProduct& second, const GemmGrid& grid, bool in_cluster,
             const Tiling& tiling);

// Of the launch that `work` describes, and of the pass that adds its pieces of K.
Estimate estimate(const GemmProblem& problem, const GemmGrid& grid, const Work& work, const Device& device);

// Whether every row of the output is dense, and starts on a multiple of `width` elements.
bool has_aligned_rows(const GemmProblem& problem, int width);

// Whether the sum is so short that the few roundings of plain float32 beat the split of its operands.
bool needs_plain_float32(const GemmProblem& problem);

// Calls `visit(grid, in_cluster)` for each way to cut `steps` of K that is worth an estimate.
template <class Visit>
void for_each_split(const GemmProblem& problem, GemmGrid grid, int64_t steps, int step, bool allows_cluster,
                    const Device& device, Visit visit) {
  constexpr double kMostPartials = 5 << 20;
  const int64_t tiles = grid.tiles_m * grid.tiles_n * problem.batch.count,
                fewest = pieces_for_accuracy(problem);
  const double outputs = static_cast<double>(problem.batch.count * problem.m) * problem.n;
  int last = 0;
  const auto offer = [&](int64_t pieces, bool in_cluster) {
    grid.split_k(steps * step, pieces, step);
    if (grid.splits <= last) return;
    last = grid.splits;
    visit(grid, in_cluster && grid.splits > 1);
  };
  offer(fewest, allows_cluster && fewest <= kMaxCluster);
  for (const int fillings : {1, 2, 4}) {
    const int64_t wanted = fillings * device.multiprocessors / tiles;
    if (wanted < 2) continue;
    if (allows_cluster) offer(std::min<int64_t>(wanted, kMaxCluster), true);
    if (wanted > (allows_cluster ? kMaxCluster : 1) && wanted * outputs <= kMostPartials)
      offer(std::min(wanted, steps / 4), false);
  }
}

// For the portable kernels, which give each unit a block.
struct GemmPlan {
  GemmKernel kernel = GemmKernel::kTiled;
  sm80::TileShape tile = sm80::kSmallTile;  // of the tiled kernel
  FmaTile fma_tile = {};
  int threads = 0;  // of the dot and the register-fed kernel
  int rows = 8;     // of the dot and the axpy kernel
  OperandLayout a;
  OperandLayout b;
  GemmGrid grid;

  bool in_cluster = false;     // the pieces of K meet in a cluster's shared memory, not in the workspace
  bool is_transposed = false;  // it is for the product of the transposes

  bool needs_partials() const { return grid.splits > 1 && !in_cluster; }
  const char* name() const;
};

// Only the dot kernel takes a second product.
Choice<GemmPlan> plan_gemm(const GemmProblem& problem, const Device& device,
                           const SecondProduct& second = {});

}  // namespace fusewright
