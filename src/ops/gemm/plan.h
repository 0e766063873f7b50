#pragma once

#include <optional>

#include "block/sm80/shapes.h"
#include "ops/gemm/problem.h"

namespace fusewright {

enum class GemmKernel {
  kSkinny,  // a few rows, on the ordinary float32 units
  kDirect,  // small or thin products: tensor cores fed straight from device memory
  kTiled,   // the portable tensor-core main loop
};

struct OperandLayout {
  Major major = Major::kK;
  bool in_chunks = false;  // every line of every matrix is dense and starts on a 16-byte boundary
};

// The skinny kernel's block covers this many outputs: 8 rows of them or, in vectors, also 4 or 2.
inline constexpr int kSkinnySums = 16;
inline constexpr int kSkinnyMaxThreads = 512;

// The direct kernel's tile is square. Its warps take turns of this many bytes along K.
inline constexpr int kDirectTile = 32;
inline constexpr int kDirectTurnBytes = 128;
inline constexpr int kDirectMaxThreads = 256;

// As many as its registers allow.
constexpr int direct_warps_per_sm(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kSplitFloat32 || arithmetic == Arithmetic::kTf32 ? 8 : 16;
}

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

// How long a kernel takes, fitted to an H200. Plans are only compared, so other cards use the same figures.
struct Cost {
  double startup;  // microseconds
  double rate;     // multiply-adds of one SM in a microsecond
  double ramp;     // what starting and finishing a tile costs, as a length of K

  double of(int64_t tiles, int tile_area, int64_t k, int splits, const Device& device) const {
    const auto rounds = static_cast<double>(ceil_div(tiles * splits, device.multiprocessors));
    return startup + rounds * tile_area * (static_cast<double>(k) / splits + ramp) / rate;
  }
};

inline constexpr double kCopyBytesPerMicrosecond = 2.2e6;

// Of adding up the pieces of K through the workspace.
double partials_time(const GemmProblem& problem, const GemmGrid& grid);

// For the portable kernels, which give each unit a block.
struct GemmPlan {
  GemmKernel kernel = GemmKernel::kTiled;
  sm80::TileShape tile = sm80::kSmallTile;  // of the tiled kernel
  int threads = 0;                          // of the other two
  int skinny_rows = 8;
  OperandLayout a;
  OperandLayout b;
  GemmGrid grid;

  bool in_cluster = false;  // the pieces of K meet in a cluster's shared memory, not in the workspace
  double microseconds = 0;  // an estimate, by which plans are compared

  bool needs_partials() const { return grid.splits > 1 && !in_cluster; }
  const char* name() const;
};

GemmPlan plan_gemm(const GemmProblem& problem, const Device& device);

// The plan for both terms in one launch, if that is the faster way.
std::optional<GemmPlan> plan_joint_gemm(const GemmProblem& problem, const ExtraTerm& extra,
                                        const Device& device);

}  // namespace fusewright
