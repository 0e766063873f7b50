#pragma once

#include <optional>

#include "block/sm80/shapes.h"
#include "ops/gemm/problem.h"

namespace fusewright {

enum class GemmKernel {
  kSkinny,  // a few rows, on the ordinary float32 units
  kTiled,   // the portable tensor-core main loop
};

struct OperandLayout {
  Major major = Major::kK;
  bool in_chunks = false;  // every line of every matrix is dense and starts on a 16-byte boundary
};

// The skinny kernel's block covers this much of the output.
inline constexpr int kSkinnyRows = 8;
inline constexpr int kSkinnyColumns = 2;
inline constexpr int kSkinnyMaxThreads = 512;

inline constexpr int kMaxCluster = 8;  // the largest that needs no opt-in

struct GemmPlan {
  GemmKernel kernel = GemmKernel::kTiled;
  sm80::TileShape tile = sm80::kSmallTile;  // of the tiled kernel
  int threads = 0;                          // of the skinny kernel
  OperandLayout a;
  OperandLayout b;
  int64_t tiles_m = 0;
  int64_t tiles_n = 0;
  // K is cut into `splits` pieces of `split_depth`, each summed by its own block. The pieces meet in a
  // cluster's shared memory, or else in the workspace, where a second kernel adds them in order.
  int splits = 1;
  int64_t split_depth = 0;
  bool in_cluster = false;

  bool needs_partials() const { return splits > 1 && !in_cluster; }
  const char* name() const;
};

GemmPlan plan_gemm(const GemmProblem& problem, const Device& device);

// The plan for both terms in one launch, if that is the faster way.
std::optional<GemmPlan> plan_joint_gemm(const GemmProblem& problem, const ExtraTerm& extra,
                                        const Device& device);

}  // namespace fusewright
