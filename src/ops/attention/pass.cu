// One pass of attention (plan.h) in float32, with each product as three of float16 parts. It follows
// FlashAttention (Dao and others, arXiv 2205.14135) in never storing the scores.
//
// The kernel is persistent. A consumer splits its own 64 rows into registers, and the other side's tiles come
// from feed.cuh's producer. For each it multiplies the scores, turns them into weights, splits those, and
// multiplies them by the tile again, which wgmma now reads transposed. That product starts from zero and is
// added by ordinary FMAs, since tensor cores truncate. One consumer's arithmetic hides behind the other's
// products.
//
// Every row of every operand has its own scale. The weights take those of the tile's rows over before they
// are split, so what underflow takes from a sum is far below the rounding of its largest term. careful.cu
// decides whether the products along channels were as safe.
#include "math/fast.h"
#include "ops/attention/feed.cuh"

namespace fusewright::sm90 {
namespace {

using enum AttentionPass;

template <AttentionPass kPass, int kWidth>
struct PassKernel {
  using Tile = AttentionTile<kWidth>;
  using Unit = UnitWalk::Unit;
  using Scores = float[kTileRows / 2];  // index 4 j + 2 half + i has column 8 j + 2 t + i
  static constexpr bool kOwnsQueries = owns_queries(kPass), kNeedsSlopes = needs_slopes(kPass);
  static constexpr bool kJoins = kPass == kGradKey && can_join_gradients(kWidth);
  static constexpr bool kSharesSecond =
      kNeedsSlopes && kWidth == (kJoins ? 64 : 128);  // for want of registers
  static constexpr int kSlots = kWidth < 128 ? 5 : kSharesSecond ? 2 : 3;
  static constexpr int kSummed = kNeedsSlopes ? 0 : 1;  // the tile's operand that the weights multiply
  static constexpr int kChunkBytes = kTileRows * 16, kPartBytes = kWidth / 8 * kChunkBytes;
  static_assert(kTilesOfUnit == kConsumers);

  struct Shared {
    Tile slots[kSlots];
    std::conditional_t<kSharesSecond, TileParts<kWidth>, char> second[kConsumers];
    RingBarriers<kSlots> barriers;
  };

  // What a lane keeps of its two rows.
  struct Own {
    PartFragments<kWidth> operands[kNeedsSlopes && !kSharesSecond ? 2 : 1];
    float unscale[2][2];  // by operand; the first includes the scores' scale
    float shift[2];       // forward, the largest score so far
    float delta[2];
    float sum[2] = {};                     // of this lane's weights
    WarpRows<kWidth> results[1 + kJoins];  // from that of operand kSummed on
  };

  const PassLaunch& launch;
  Shared& shared;
  const PassFeed<kPass, kWidth> feed{launch};
  const AttentionPanel& panel = launch.panel;
  const AttentionProblem& problem = panel.problem;
  const AttentionSide &own_side = feed.own_side, &other_side = feed.other_side;

  __device__ __forceinline__ void consume(Ring<kSlots> ring, int consumer) const {
    const OperandBase slots(shared.slots);
    UnitWalk walk{launch, own_side};
#pragma unroll 1
    for (bool is_next_redone = feed.is_redone(walk); walk.exists();) {
      const Unit unit = walk.unit();
      walk.advance();
      const bool is_redone = is_next_redone;
      is_next_redone = feed.is_redone(walk);  // asked ahead, to hide the latency
      if (is_redone) continue;
      const int own_tile = unit.first_tile + consumer;
      const bool exists = own_tile < own_side.tiles.value();
      const TileRange seen = exists ? visible_tiles(panel, kPass, own_tile, own_tile) : TileRange{};
      Own own;
      load(own, unit, own_tile, consumer);
      for (auto& result : own.results) result = {}, result.pin();
      if (walk.exists()) {
        const Unit next = walk.unit();
        feed.template prefetch<1 + kNeedsSlopes>(own_side, next.family, next.member,
                                                 next.first_tile + consumer);
      }
      feed.for_each_tile(unit, [&](int member, int tile, bool) __attribute__((always_inline)) {
        ring.wait_until_full();
        if (tile >= seen.first && tile < seen.end) {
          const OperandBase base = slots.plus(uniform(ring.slot()) * sizeof(Tile));
          add_tile(own, {unit.family, unit.member + member, own_tile, tile}, shared.slots[ring.slot()].facts,
                   base);
        }
        ring.release(ring.slot());
        ring.advance();
      });
      finish(own, {fresh(unit.family), fresh(unit.member)}, fresh(own_tile));
    }
  }

  __device__ __forceinline__ float* own_rows(const Matrices& matrices, const Unit& unit, int first) const {
    return panel.row_of(matrices, own_side, unit.family, unit.member, first);
  }

  __device__ __forceinline__ void load(Own& own, const Unit& unit, int tile, int consumer) const {
    const bool exists = tile < own_side.tiles.value();
    const int64_t index = own_side.first_tile(unit.family, unit.member) + tile;
#pragma unroll
    for (int i = kNeedsSlopes; i >= 0; --i) {
      const auto [fragments, unscale, largest] =
          feed.load(own_side, i, unit.family, unit.member, tile).split();
      for (int half = 0; half < 2; ++half)
        own.unscale[i][half] = unscale[half] * (i == 0 ? problem.scale : 1.0f);
      if (kPass == kOutput && exists) write_summary(own_side, index, {{largest}});
      if constexpr (kSharesSecond) {
        if (i == 1) {
          sync_consumer(consumer);  // the last unit's has been read
          fragments.store(shared.second[consumer]);
          ptx::fence_proxy_async(ptx::space_shared);
          sync_consumer(consumer);
          continue;
        }
      }
      own.operands[i] = fragments;
    }
    for (int half = 0; half < 2; ++half) {
      own.shift[half] = -INFINITY, own.delta[half] = 0.0f;
      if (kPass != kGradQuery || !exists) continue;
      const RowFacts& facts = reinterpret_cast<const Tile*>(own_side.packed)[index].facts;
      const int at = scale_position(own_row(half));
      own.shift[half] = facts.shift[at], own.delta[half] = facts.delta[at],
      own.unscale[1][half] = facts.unscale[1][at];
    }
  }

  // `a(part, step)` and `b(part, step)` give the operands. The small terms come first, while truncation costs
  // them least.
  template <int kSteps, bool kKMajorB, int kCount, class A, class B>
  __device__ __forceinline__ static void multiply(float (&sums)[kCount], A a, B b) {
    const auto product = [&](int of_a, int of_b, int step, bool continues) {
      if constexpr (kKMajorB) {
        wgmma(sums, a(of_a, step), b(of_b, step), continues);
      } else {
        wgmma<__half, false>(sums, a(of_a, step), b(of_b, step), continues);
      }
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) product(1, 0, step, step > 0), product(0, 1, step, true);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) product(0, 0, step, true);
    wgmma_commit();
  }

  __device__ __forceinline__ static auto in_registers(const auto& fragments) {
    return [&fragments](int part, int step) -> auto& { return fragments.parts[part][step]; };
  }

  __device__ __forceinline__ static auto along_channels(OperandBase parts) {
    return [parts](int part, int step) {
      return parts.plain_descriptor(part * kPartBytes + 2 * step * kChunkBytes, kChunkBytes);
    };
  }

  // Calls `visit(index, half, fact)` for each of a lane's scores, with its column's entry in `facts`.
  template <class Visit>
  __device__ __forceinline__ static void for_each_score(const float (&facts)[kTileRows], Visit visit) {
#pragma unroll
    for (int first = 0; first < kTileRows / 2; first += 8) {
      const auto four = Vector<float, 4>::load(facts + 2 * first + lane_index() % 4 * 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(first + i, i / 2 % 2, four.elements[i / 4 * 2 + i % 2]);
    }
  }

  struct Place {
    int family;
    int member;  // of the queries
    int own_tile;
    int other_tile;
  };

  __device__ __forceinline__ void add_tile(Own& own, const Place& place, const RowFacts& facts,
                                           OperandBase tile) const {
    Scores scores;
    [[maybe_unused]] Scores slopes;
    for (auto& operand : own.operands) operand.pin();
    wgmma_fence();
    multiply<kWidth / 16, true>(scores, in_registers(own.operands[0]), along_channels(tile));
    if constexpr (kNeedsSlopes && !kSharesSecond)
      multiply<kWidth / 16, true>(slopes, in_registers(own.operands[1]),
                                  along_channels(tile.plus(2 * kPartBytes)));
    wgmma_wait<0>();
    pin(scores);

    for_each_score(facts.unscale[0], [&](int i, int half, float unscale) {
      scores[i] = scores[i] * unscale * own.unscale[0][half];
    });
    if (problem.mask.data) add_mask(scores, place);
    hide_edges(scores, place);
    float fading[2] = {1.0f, 1.0f};
    if constexpr (kPass == kOutput) {
      weigh_online(scores, own, fading);
    } else {
      // Stock's statistics are rounded, and may lie far below a score that a large mask has shifted.
      for_each_score(facts.shift, [&](int i, int half, float shift) {
        scores[i] = fast_exp2(fminf(scores[i] - (kOwnsQueries ? own.shift[half] : shift), 0.0f) * kLog2e);
      });
    }
    if constexpr (kJoins) {
      if (launch.plan.results[1].data) add_weighted(own.results[1], scores, fading, facts, tile, 1);
    }
    if constexpr (kSharesSecond) {
      const OperandBase second(&shared.second[fresh_thread_index() / kWarpgroupSize]);
      pin(scores);
      wgmma_fence();
      multiply<kWidth / 16, true>(slopes, along_channels(second), along_channels(tile.plus(2 * kPartBytes)));
      wgmma_wait<0>();
    }
    if constexpr (kNeedsSlopes) {
      pin(slopes);
      for_each_score(facts.unscale[1], [&](int i, int, float unscale) { slopes[i] *= unscale; });
      for_each_score(facts.delta, [&](int i, int half, float delta) {
        scores[i] *= fmaf(slopes[i], own.unscale[1][half], -(kOwnsQueries ? own.delta[half] : delta));
      });
    }
    add_weighted(own.results[0], scores, fading, facts, tile, kSummed);
  }

  __device__ __forceinline__ void add_mask(Scores& scores, const Place& place) const {
    const Matrices& mask = problem.mask;
    const int64_t own_stride = kOwnsQueries ? mask.row_stride : mask.column_stride,
                  stride = kOwnsQueries ? mask.column_stride : mask.row_stride;
    const int first = place.other_tile * kTileRows + fresh_thread_index() % 4 * 2,
              left = other_side.rows - first;
    const float* start =
        panel.row_of(mask, panel.queries, fresh(place.family), place.member, 0) + first * stride;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* source =
          start + min(place.own_tile * kTileRows + own_row(half), own_side.rows - 1) * own_stride;
      if (kOwnsQueries && mask.is_in_vectors) {
#pragma unroll
        for (int j = 0; j < kTileRows / 8; ++j) {
          const auto pair = 8 * j < left ? Vector<float, 2>::load(source + 8 * j) : Vector<float, 2>{};
          for (int i = 0; i < 2; ++i) scores[4 * j + 2 * half + i] += pair.elements[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kTileRows / 4; source += (i % 2 ? 7 : 1) * stride, ++i)
          scores[sum_index(half, i)] += column_in_warp(0, i) < left ? *source : 0.0f;
      }
    }
  }

  // Those past the other side's end, and those of keys that come after their query.
  __device__ __forceinline__ void hide_edges(Scores& scores, const Place& place) const {
    const int rows = other_side.rows - place.other_tile * kTileRows;
    const bool is_diagonal = problem.is_causal && place.own_tile == place.other_tile;
    if (rows >= kTileRows && !is_diagonal) return;
    const int first = fresh_thread_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int begin = is_diagonal && !kOwnsQueries ? own_row(half) : 0,
                end = is_diagonal && kOwnsQueries ? min(own_row(half) + 1, rows) : rows;
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) {
        const int column = column_in_warp(0, i);
        if ((!kOwnsQueries && column < begin - first) || column >= end - first)
          scores[sum_index(half, i)] = -INFINITY;
      }
    }
  }

  // Turns scores into weights beside their row's largest so far. What was summed before must fade to match.
  __device__ __forceinline__ void weigh_online(Scores& scores, Own& own, float (&fading)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = own.shift[half], sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) largest = fmaxf(largest, scores[sum_index(half, i)]);
      largest = across_quad(largest, [](float a, float b) { return fmaxf(a, b); });
      const float shift = largest < problem.lowest_score ? 0.0f : largest;
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) {
        float& score = scores[sum_index(half, i)];
        score = fast_exp2((score - shift) * kLog2e), sum += score;
      }
      fading[half] = fast_exp2((own.shift[half] - shift) * kLog2e);
      own.shift[half] = largest, own.sum[half] = fmaf(own.sum[half], fading[half], sum);
    }
  }

  __device__ __forceinline__ static void add_weighted(WarpRows<kWidth>& result, const Scores& scores,
                                                      const float (&fading)[2], const RowFacts& facts,
                                                      OperandBase tile, int operand) {
    const OperandBase parts = tile.plus(operand * 2 * kPartBytes);
    Scores weights;
    for_each_score(facts.unscale[operand],
                   [&](int i, int, float unscale) { weights[i] = scores[i] * unscale; });
    PartFragments<kTileRows> fragments;
    float unscale[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0.0f;
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) largest = fmaxf(largest, fabsf(weights[sum_index(half, i)]));
      const RowSplit scale(across_quad(largest, [](float a, float b) { return fmaxf(a, b); }));
#pragma unroll
      for (int i = 0; i < kTileRows / 4; i += 2) {
        auto& [high, low] = fragments.parts;
        scale.split(weights[sum_index(half, i)], weights[sum_index(half, i + 1)], high[i / 4][i % 4 + half],
                    low[i / 4][i % 4 + half]);
      }
      unscale[half] = scale.unscale();
    }
    constexpr int kColumns = kWidth < 64 ? kWidth : 64;
#pragma unroll
    for (int first = 0; first < kWidth; first += kColumns) {
      float sums[kColumns / 2];
      fragments.pin();
      wgmma_fence();
      multiply<kTileRows / 16, false>(sums, in_registers(fragments), [&](int part, int step) {
        return parts.plain_descriptor(part * kPartBytes + first / 8 * kChunkBytes + step * 16 * 16, 128,
                                      kChunkBytes);
      });
      wgmma_wait<0>();
      pin(sums);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        float& total = result.of_sum(first / 2 + i);
        total = fmaf(sums[i], unscale[i / 2 % 2], kPass == kOutput ? total * fading[i / 2 % 2] : total);
      }
      result.pin();
    }
  }

  __device__ __forceinline__ void finish(Own& own, const Unit& unit, int tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float factor = kNeedsSlopes ? problem.scale : 1.0f;
      if constexpr (kPass == kOutput) {
        const float sum = quad_sum(own.sum[half]);
        const bool is_masked = sum == 0.0f;
        const int row = tile * kTileRows + own_row(half);
        factor = is_masked ? 0.0f : 1.0f / sum;
        if (problem.statistics.data && lane_index() % 4 == 0 && row < problem.padded_queries) {
          write_statistics(problem.statistics, own_rows(problem.statistics, unit, row),
                           row >= problem.queries ? INFINITY
                           : is_masked            ? 0.0f
                                                  : own.shift[half],
                           is_masked || row >= problem.queries ? 0.0f : logf(sum));
        }
      }
#pragma unroll
      for (float& value : own.results[0].values[half]) value *= factor;
    }
#pragma unroll
    for (int i = 0; i <= kJoins; ++i) {
      const Matrices& result = launch.plan.results[kSummed + i];
      if (i == 0 || result.data)
        own.results[i].store(result, own_rows(result, unit, tile * kTileRows),
                             own_side.rows - tile * kTileRows);
    }
  }
};

template <AttentionPass kPass, int kWidth, bool kSplits>
__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ PassLaunch launch) {
  using Kernel = PassKernel<kPass, kWidth>;
  extern __shared__ __align__(128) char memory[];
  const Kernel kernel{launch, *reinterpret_cast<typename Kernel::Shared*>(memory)};
  run_roles<kSplits ? kWarpgroupSize : 1, kSplits ? 200 : 240>(
      kernel.shared.barriers, kConsumerWarps,
      [&](auto& ring) __attribute__((always_inline)) {
        if constexpr (kSplits) {
          kernel.feed.split_tiles(ring, kernel.shared.slots);
        } else {
          kernel.feed.copy_tiles(ring, kernel.shared.slots);
        }
      },
      [&](auto ring, int consumer) __attribute__((always_inline)) { kernel.consume(ring, consumer); });
}

}  // namespace

void launch_attention_pass(const AttentionPanel& panel, const PassPlan& plan, const Execution& execution) {
  dispatch_among<kOutput, kGradQuery, kGradKey, kGradValue>(plan.pass, [&]<AttentionPass kPass>() {
    dispatch_among<32, 64, 128>(panel.width, [&]<int kWidth>() {
      const LaunchShape shape{std::min(plan.jobs, execution.device().multiprocessors), kThreads,
                              sizeof(typename PassKernel<kPass, kWidth>::Shared)};
      const PassLaunch arguments{panel, plan};
      panel.is_packed
          ? launch<attention_kernel<kPass, kWidth, false>>(execution, shape, arguments)
          : launch<attention_kernel<kPass, kWidth, can_split(kPass, kWidth)>>(execution, shape, arguments);
    });
  });
}

}  // namespace fusewright::sm90
