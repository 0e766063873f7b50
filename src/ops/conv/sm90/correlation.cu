// dW[shift, o, i] = sum over the positions p of  dY[p + shift, o] * x[p, i],  as planned in correlation.h.
//
// A block sums one piece of the positions, through the ring of block/sm90/pipeline.cuh. A slot holds one
// strip of x, which is wgmma's B, and each warp's lines of dY. A comes through registers, so a tap along x is
// only another address in the same lines, and the warps of one wgmma may have different jobs. One group of
// products stays in flight while the next is loaded. A split reduction adds the pieces in order.
//
// The zeros at the positions without a pixel would turn a NaN or an infinity in dY into a NaN that the
// definition lacks. So if the packing met one, warps zero dY there too.
#include "block/sm90/pipeline.cuh"
#include "ops/conv/sm90/correlation.cuh"
#include "ops/conv/sm90/reports.cuh"
#include "ops/conv/weight_gradient.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kSteps = kChunksOfStrip / 2;
static_assert(kCorrelationWarps == kConsumerWarps);

struct CorrelationLaunch {
  CorrelationPlan plan;
  ConvPlan planes;
  PackedOperands grad;
  const char* strips;
};

struct Job {
  int shift_x;  // of its first tap
  int shift_y;
  int shift_z;
  int chunk;  // its first; past the last for a warp without a job

  __device__ __forceinline__ Job(const CorrelationLaunch& launch, uint32_t index) {
    shift_x = peel(index, launch.plan.tap_groups) * launch.plan.taps_of_job * launch.planes.x.axis.dilation;
    shift_y = peel(index, launch.plan.taps_y) * launch.planes.y.axis.dilation;
    shift_z = peel(index, launch.plan.taps_z) * launch.planes.z.axis.dilation;
    chunk = index * launch.plan.lines_of_job;
  }
};

struct BlockPlace {
  int first_job;
  int column_tile;
  int piece;
  int group;

  __device__ __forceinline__ explicit BlockPlace(const WeightGradient& gradient) {
    uint32_t rest = fresh(blockIdx.x);
    first_job = peel(rest, gradient.tiles_m) * kCorrelationWarps, column_tile = peel(rest, gradient.tiles_n);
    piece = peel(rest, gradient.pieces), group = rest;
  }
};

template <class T, int kColumns, int kTaps>
struct CorrelationKernel {
  static constexpr int kWidth = kVectorWidth<T>, kLines = kChannelsOfJob / kWidth,
                       kPositions = kChunksOfStrip * kWidth;
  static constexpr int kSlots = correlation_slots(kColumns), kStripBytes = kChunksOfStrip * kColumns * 16;
  using Sums = float[kTaps][kColumns / 2];

  const CorrelationLaunch& launch;
  const CorrelationPlan& plan;
  char* slots;

  __device__ __forceinline__ int first_strip(const BlockPlace& place) const {
    return place.piece * static_cast<int>(plan.gradient.piece_pixels / kPositions);
  }
  __device__ __forceinline__ int end_strip(const BlockPlace& place) const {
    return min(first_strip(place) + plan.gradient.piece_pixels / kPositions, plan.strips);
  }

  // One thread could not issue a slot's many copies fast enough, so each slot has a warp of its own.
  __device__ __forceinline__ void produce(Ring<kSlots>& ring) const {
    const BlockPlace place(plan.gradient);
    const ConvPlan& planes = launch.planes;
    const int warp = fresh_thread_index() / kWarpSize % 4;
    __shared__ const char* lines[4]
                                [kCorrelationWarps * kLines];  // where each starts, in each warp's own table
#pragma unroll 1
    for (int line = 0; line < kCorrelationWarps * kLines; ++line) {
      const Job job(launch, place.first_job + line / kLines);
      const int64_t plane = place.group * planes.chunks + min(job.chunk + line % kLines, planes.chunks - 1),
                    shift = (job.shift_z * planes.y.pitch.value() + job.shift_y) * planes.x.pitch.value() +
                            job.shift_x;
      lines[warp][line] = launch.grad.input + (plane * planes.plane + planes.margin + shift) * 16;
    }
    const char* strips =
        launch.strips + (place.group * plan.gradient.tiles_n + place.column_tile) * plan.strips * kStripBytes;
#pragma unroll 1
    for (int strip = first_strip(place), end = end_strip(place); strip < end; ++strip, ring.advance()) {
      if (ring.slot() != warp) continue;
      uint64_t* full = ring.acquire(plan.slot_bytes());
      char* target = slots + ring.slot() * plan.slot_bytes();
      copy_bytes(target, strips + int64_t{strip} * kStripBytes, kStripBytes, full);
      target += kStripBytes;
#pragma unroll 4
      for (const char* line : lines[warp])
        copy_bytes(target, line + int64_t{strip} * kPositions * 16, plan.line_bytes, full),
            target += plan.line_bytes;
    }
  }

  // In float32, a lane's two rows are neighbouring channels, so that one load has both.
  __device__ __forceinline__ static int channel_of_row(int lane, int half) {
    return kIsFloat<T> ? lane / 4 * 2 + half : lane / 4 + 8 * half;
  }

  // Where this lane starts reading, in a slot.
  __device__ __forceinline__ int own_offset() const {
    const int lane = lane_index(), lines = kStripBytes + warp_index() * kLines * plan.line_bytes;
    return lines + (kIsFloat<T> ? lane / 8 * plan.line_bytes + lane % 4 * 16 + lane / 4 % 2 * 8
                                : lane / 8 % 2 * plan.line_bytes + (lane / 16 * 8 + lane % 8) * 16);
  }

  __device__ __forceinline__ static void load(uint32_t (&a)[4], const char* own) {
    if constexpr (kIsFloat<T>) {
      const uint2 first = *reinterpret_cast<const uint2*>(own),
                  second = *reinterpret_cast<const uint2*>(own + 4 * 16);
      a[0] = first.x, a[1] = first.y, a[2] = second.x, a[3] = second.y;
    } else {
      sm80::load_matrices_transposed(a, own);
    }
  }

  // Which bits of this lane's words for one half of a step belong to pixels.
  __device__ __forceinline__ uint32_t real_bits(uint32_t first) const {
    const uint32_t own = first + fresh_thread_index() % 4 * (kWidth / 4);
    const auto exists = [&](int i) { return PixelAt(plan.gradient, own + i).exists; };
    return exists(0) * (kIsFloat<T> ? ~0u : 0xffffu) | (!kIsFloat<T> && exists(1)) * 0xffff0000u;
  }

  template <bool kMasks>
  __device__ __forceinline__ void multiply(Sums& sums, Ring<kSlots>& ring) const {
    const BlockPlace place(plan.gradient);
    const OperandBase base(slots);
    const int to_next_tap = launch.planes.x.axis.dilation * 16, end = end_strip(place);
    const char* own = slots + own_offset();
    // A group of one leaves the tensor cores idle half the time, but the widest sums leave no room for more.
    constexpr int kGroup = kColumns == 128 ? 1 : 64 / kColumns * kTaps, kGroups = kColumns == 128 ? kTaps : 2,
                  kStepsOfRound = kGroup * kGroups / kTaps;
    uint32_t a[kGroups][kGroup][4];
    int previous = -1;
#pragma unroll 1
    for (int strip = first_strip(place); strip < end; ++strip, ring.advance()) {
      const int slot = uniform(ring.slot()) * plan.slot_bytes();
      ring.wait_until_full();
#pragma unroll(kMasks ? 1 : kSteps)
      for (int round = 0; round < kSteps; round += kStepsOfRound) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const auto step_of = [&](int i) { return round + (group * kGroup + i) / kTaps; };
          const auto tap_of = [&](int i) { return (group * kGroup + i) % kTaps; };
#pragma unroll
          for (int i = 0; i < kGroup; ++i) {
            load(a[group][i], own + slot + tap_of(i) * to_next_tap + step_of(i) * 2 * kWidth * 16);
#pragma unroll
            for (int word = 0; word < 4 && kMasks; ++word)
              a[group][i][word] &= real_bits(strip * kPositions + (2 * step_of(i) + word / 2) * kWidth);
          }
          for (auto& fragment : a[group]) pin(fragment);
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < kGroup; ++i)
            wgmma<T>(sums[tap_of(i)], a[group][i],
                     base.plain_descriptor(slot + step_of(i) * 2 * kColumns * 16, kColumns * 16), true);
          wgmma_commit();
          wgmma_wait<kGroups - 1>();
        }
        if (round == 0 && previous >= 0) ring.release(previous);
      }
      previous = ring.slot();
    }
    wgmma_wait<0>();
    ring.release(previous);
  }

  __device__ __forceinline__ void write(const Sums& sums) const {
    const ConvProblem& problem = plan.gradient.adjoint;
    const BlockPlace place(plan.gradient);
    const int thread = fresh_thread_index(), lane = thread % kWarpSize;
    const Job job(launch, place.first_job + thread / kWarpSize);
    const int first_column = place.column_tile * kColumns + lane % 4 * 2,
              columns = problem.out_channels - first_column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = channel_of_row(lane, half), chunk = job.chunk + row / kWidth;
      const PlaneContent content(launch.planes, chunk, kWidth);
      const int channel = content.channel + row % kWidth,
                tap_z = tap_at_shift(problem.z, content.phase_z, job.shift_z),
                tap_y = tap_at_shift(problem.y, content.phase_y, job.shift_y);
      if (chunk >= launch.planes.chunks || channel >= problem.in_channels || tap_z < 0 || tap_y < 0) continue;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int tap_x =
            tap_at_shift(problem.x, content.phase_x, job.shift_x + tap * launch.planes.x.axis.dilation);
        if (tap_x < 0) continue;
        float* target =
            first_column + partial_row(plan.gradient, place.group,
                                       (tap_z * problem.y.kernel + tap_y) * problem.x.kernel + tap_x,
                                       place.piece, channel);
#pragma unroll
        for (int column = 0; column < kColumns; column += 8) {
          const float* pair = sums[tap] + column / 2 + 2 * half;
          if (problem.out_channels % 2 == 0) {
            if (column < columns) *reinterpret_cast<float2*>(target + column) = {pair[0], pair[1]};
          } else {
            if (column < columns) target[column] = pair[0];
            if (column + 1 < columns) target[column + 1] = pair[1];
          }
        }
      }
    }
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring) const {
    const Report report = read_reports(launch.grad.reports, launch.planes.words_of_reports());
    Sums sums = {};
    for (auto& of_tap : sums) pin(of_tap);
    if (report.of_input & kNonFinite) {
      multiply<true>(sums, ring);
    } else {
      multiply<false>(sums, ring);
    }
    for (auto& of_tap : sums) pin(of_tap);
    write(sums);
  }
};

template <class T, int kColumns, int kTaps>
__global__ void __launch_bounds__(kThreads, 1)
    correlation_kernel(const __grid_constant__ CorrelationLaunch launch) {
  extern __shared__ __align__(128) char slots[];
  __shared__ RingBarriers<correlation_slots(kColumns)> barriers;
  const CorrelationKernel<T, kColumns, kTaps> kernel{launch, launch.plan, slots};
  run_roles<4>(
      barriers, kConsumerWarps, [&](auto& ring) { kernel.produce(ring); },
      [&](auto ring, int) { kernel.consume(ring); });
}

}  // namespace

void launch_correlation(const CorrelationPlan& plan, const ConvPlan& planes, const PackedOperands& grad,
                        const char* strips, const Execution& execution) {
  const LaunchShape shape{plan.gradient.blocks(), kThreads,
                          correlation_slots(plan.columns) * plan.slot_bytes()};
  dispatch_type(plan.gradient.adjoint.dtype, [&]<class T>() {
    dispatch_among<32, 64, 128>(plan.columns, [&]<int kColumns>() {
      dispatch_among<2, 3>(plan.taps_of_job, [&]<int kTaps>() {
        launch<correlation_kernel<T, kColumns, kTaps>>(execution, shape,
                                                       CorrelationLaunch{plan, planes, grad, strips});
      });
    });
  });
}

}  // namespace fusewright::sm90
