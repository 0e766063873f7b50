// Gives split products all of float32's range, by running their main loop again (docs/accuracy.md).
//
// A first pass under a LiftedSplit settles every sum that it leaves finite. The others are open, and each
// pass here closes some. The threads that share a main loop decide together which come next.
#pragma once

#include "block/sm80/split/parts.cuh"

namespace fusewright::sm80 {

inline constexpr float kSmallestFactor = 0x1p-60f;  // whose products are not truncated as subnormals
inline constexpr float kLowering = 0x1p-80f;

// A pass over the large values is followed by those that add what it left out: A's small values, then B's.
enum Pass {
  kLarge,
  kStrictlyLarge = kLarge + 3,    // if that left a sum tiny
  kLowered = kStrictlyLarge + 3,  // if a sum overflowed, and its small terms no longer count
};

// Not a table: constant memory adds 0.3 us to every launch of every kernel in its file.
__device__ __forceinline__ Windows windows_of(int pass) {
  const float limit = pass < kStrictlyLarge ? kSmallestSplit : kSmallestFactor;
  constexpr Windows::Scales kOnlyLarge{0.0f, 1.0f}, kOnlySmall{0x1p40f, 0.0f}, kAll{1.0f, 1.0f};
  if (pass == kLowered) return {0.0f, {{.large = kLowering}, {.large = kLowering}}};
  if (pass % 3 == 0) return {limit, {kOnlyLarge, kOnlyLarge}};
  if (pass % 3 == 1) return {limit, {kOnlySmall, kAll}, 0x1p-40f};
  return {limit, {kOnlyLarge, kOnlySmall}, 0x1p-40f};
}

template <int kCount, class Test>
__device__ __forceinline__ uint64_t sums_where(const float (&sums)[kCount], Test test) {
  int halves[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (test(sums[i])) halves[i / 32] |= 1u << i % 32;
    halves[i / 32] = fresh(halves[i / 32]);
  }
  return uint64_t{static_cast<uint32_t>(halves[1])} << 32 | static_cast<uint32_t>(halves[0]);
}

template <int kCount>
__device__ __forceinline__ bool has_open_sum(const float (&sums)[kCount]) {
  float zero_if_finite[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) zero_if_finite[i % 2] = fmaf(sums[i], 0.0f, zero_if_finite[i % 2]);
  return zero_if_finite[0] + zero_if_finite[1] != 0.0f;
}

// `run(split)` is the main loop. `any(flag)` is a vote of its threads, and a barrier after each run.
template <int kCount, class Any, class Run>
__device__ __forceinline__ void settle_open_sums(float (&sums)[kCount], const LiftedSplit& first, Any any,
                                                 Run run) {
  if (!any(has_open_sum(sums))) return;

  const auto is_non_finite = [](float sum) { return !isfinite(sum); };
  const auto is_tiny = [](float sum) { return sum != 0.0f && fabsf(sum) < kSmallestSplit; };
  const auto if_any = [&](bool flag, int pass) { return any(flag) ? 1 << pass : 0; };
  uint64_t open = sums_where(sums, is_non_finite);
  const auto clear = [&](uint64_t which) { for_each_bit<kCount>(which, [&](int i) { sums[i] = 0.0f; }); };
  if (SignSplit signs; any(first.saw_non_finite)) {
    clear(open);
    run(signs);
    if (!any((open &= ~sums_where(sums, is_non_finite)) != 0)) return;
  }

  int passes = 1 << kLarge;
#pragma unroll 1
  do {
    const int pass = uniform(__ffs(passes) - 1);
    const bool starts_anew = pass % 3 == 0;
    clear(starts_anew ? open : 0);
    WindowSplit split(windows_of(pass), open);
    run(split);
    passes = (passes & passes - 1) | if_any(starts_anew && split.left_out(Side::kA), pass + 1) |
             if_any(starts_anew && split.left_out(Side::kB), pass + 2);
    if (pass == kLowered) {
      for_each_bit<kCount>(open, [&](int i) { sums[i] = sums[i] * (1 / kLowering) * (1 / kLowering); });
    } else {
      if (passes == 0 && pass < kStrictlyLarge)
        passes = if_any((open & sums_where(sums, is_tiny)) != 0, kStrictlyLarge);
      if (passes == 0) passes = if_any((open &= sums_where(sums, is_non_finite)) != 0, kLowered);
    }
  } while (passes != 0);
}

}  // namespace fusewright::sm80
