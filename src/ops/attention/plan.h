// Attention and each of its three gradients are a pass of one form. With P = softmax(scale Q K^T + mask),
// delta = the sum of dO * O along a row, and dS = P * (dO V^T - delta):
//
//   pass          own side   other side   result
//   kOutput       Q          K, V         P V
//   kGradQuery    Q, dO      K, V         scale dS K
//   kGradKey      K, V       Q, dO        scale dS^T Q, and kGradValue's if registers allow
//   kGradValue    K          Q, dO        P^T dO
//
// A block keeps some rows of its own side, and all their sums. The other side streams past, in tiles. No two
// blocks add to one sum, so results repeat bit for bit.
#pragma once

#include "ops/attention/problem.h"

namespace fusewright::sm90 {

enum class AttentionPass { kOutput, kGradQuery, kGradKey, kGradValue };

FUSEWRIGHT_HOST_DEVICE constexpr bool owns_queries(AttentionPass pass) {
  return pass <= AttentionPass::kGradQuery;
}
FUSEWRIGHT_HOST_DEVICE constexpr bool needs_slopes(AttentionPass pass) {
  return pass == AttentionPass::kGradQuery || pass == AttentionPass::kGradKey;
}

// Whether a pass has the registers to split the other side as it goes, so that no launch need pack it.
FUSEWRIGHT_HOST_DEVICE constexpr bool can_split(AttentionPass pass, int width) {
  return pass == AttentionPass::kOutput && width < 128;
}

FUSEWRIGHT_HOST_DEVICE constexpr bool can_join_gradients(int width) { return width < 128; }

inline constexpr int kTileRows = 64;
inline constexpr int kTilesOfUnit = 2;  // that a block owns at a time
inline constexpr int kRowsOfSummary = 16;

// An operand's rows as float16 parts, each with a scale of its own: (part, 8 channels, row, 16 bytes).
template <int kWidth>
using TileParts = uint32_t[2][kWidth / 8][kTileRows][4];

// By a row's `scale_position`. The last two are the queries', in backward.
struct RowFacts {
  float unscale[2][kTileRows];
  float shift[kTileRows];  // of its scores
  float delta[kTileRows];
};

template <int kWidth>
struct alignas(128) AttentionTile {
  TileParts<kWidth> operands[2];
  RowFacts facts;
};

// What decides whether float16 parts are good enough for some rows.
struct alignas(16) Summary {
  float largest[2];  // of each operand: infinite if parts cannot hold its range, NaN if it is not finite
  float shown;       // the largest sum of |dO * O| along a row
};

// The queries with their output's gradient, or the keys with their values.
struct AttentionSide {
  Matrices operands[2];
  int rows;
  Divisor tiles;    // of one head
  Divisor members;  // heads of one family
  char* packed;     // (family, member, tile)
  Summary* summaries;

  FUSEWRIGHT_HOST_DEVICE int64_t first_tile(int family, int member) const {
    return (int64_t{family} * members.value() + member) * tiles.value();
  }
};

// The families that share one round of launches, and its scratch memory.
struct AttentionPanel {
  AttentionProblem problem;
  int width;  // of the parts: 32, 64 or 128
  bool is_packed;
  int64_t first_sample;
  int first_family;  // within that
  int families;
  Divisor families_of_sample;
  AttentionSide queries;
  AttentionSide keys;
  // These two are for backward.
  double* deltas;   // laid out as the queries' rows are in their tiles
  bool* is_redone;  // for each family

  struct Head {
    int64_t sample;
    int head;
  };

  FUSEWRIGHT_HOST_DEVICE Head head_of(const AttentionSide& side, int family, int member) const {
    uint32_t rest = first_family + family;
    const int within = peel(rest, families_of_sample);
    return {first_sample + rest, static_cast<int>(within * side.members.value() + member)};
  }
  FUSEWRIGHT_HOST_DEVICE float* row_of(const Matrices& matrices, const AttentionSide& side, int family,
                                       int member, int row) const {
    const auto [sample, head] = head_of(side, family, member);
    return matrices.row(sample, head, row);
  }
};

struct PassPlan {
  AttentionPass pass;
  Matrices results[2];  // by the operand that they sum: the first under dS, the second under P
  int units_of_head;
  // Under a causal mask, units from both ends of a head go in pairs, so that all jobs are equally long.
  bool is_paired;
  Divisor jobs_of_head;
  int jobs;
};

// Tiles of the other side.
struct TileRange {
  int first;
  int end;
};

// Those that the own tiles from `first` up to `last` can see.
FUSEWRIGHT_HOST_DEVICE inline TileRange visible_tiles(const AttentionPanel& panel, AttentionPass pass,
                                                      int first, int last) {
  const int count = (owns_queries(pass) ? panel.keys : panel.queries).tiles.value();
  if (!panel.problem.is_causal) return {0, count};
  return owns_queries(pass) ? TileRange{0, last < count ? last + 1 : count} : TileRange{first, count};
}

void launch_attention_packing(const AttentionPanel& panel, const Execution& execution);
void launch_attention_pass(const AttentionPanel& panel, const PassPlan& plan, const Execution& execution);
// Does the passes in float64, for the families whose summaries ask for it, and fills in `is_redone`.
void launch_careful_attention(const AttentionPanel& panel, std::span<const PassPlan> plans,
                              const Execution& execution);

}  // namespace fusewright::sm90
