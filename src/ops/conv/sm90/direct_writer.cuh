// The epilogue of the direct convolution: bias, shortcut, activation, the norm's moments, the store.
//
// A warp finishes the outputs of its eight octets in pieces of some channels, with 32 values a lane. Lane 4 g
// + t has those of octet g, in channels 2 t and 2 t + 1 of every eight. If they are one aligned vector, it
// stores them as they are. Otherwise they make a trip through the warp's own shared memory, so that
// neighbouring lanes store neighbouring bytes. For the moments a consumer's warps meet, at two barriers.
#pragma once

#include "block/sm90/pipeline.cuh"
#include "block/sm90/staging.cuh"
#include "math/activation.h"
#include "ops/conv/shortcut.cuh"
#include "ops/conv/sm90/direct.cuh"

namespace fusewright::sm90 {

// The output from a pixel on, in its tile's first channel.
struct alignas(16) Stretch {
  int64_t offset;
  uint32_t existing;  // a bit for each pixel, up to the last of its octet
};

template <Arithmetic kArithmetic, int kColumns, int kStride>
class DirectWriter {
  using T = ElementOf<kArithmetic>;
  static constexpr bool kExact = kArithmetic == Arithmetic::kSplitFloat32;
  static constexpr int kValues = 32, kPixels = kOctet / kStride, kRows = kValues / kPixels;  // of a lane
  static constexpr int kPieceChannels = 4 * kRows, kPiecePixels = 8 * kPixels, kProducts = kPixels / 2;
  using Values = float[kValues];

 public:
  // Product j has an octet's outputs j and j + kProducts, as wgmma's rows g and g + 8.
  using Sums = float[kProducts][kColumns / 2];

  // One warp's.
  struct Memory {
    float piece[kPieceChannels][kPiecePixels];
    // A channel's ChannelMap and then, once that has served, the count and RunningMoments of its results.
    Vector<float, 4> channels[kColumns];
    Stretch octets[8];
  };

  __device__ __forceinline__ DirectWriter(const DirectLaunch& launch, uint32_t tile, Memory* of_warps)
      : problem_(launch.problem),
        launch_(launch),
        index_(tile),
        tile_(launch.plan, tile),
        of_warps_(of_warps) {}

  // Before the products.
  __device__ __forceinline__ void prepare() const {
    ChannelMap maps[kColumns / kWarpSize];
#pragma unroll
    for (int i = 0; i < kColumns / kWarpSize; ++i) {
      const int channel = first_in_tensor() + min(i * kWarpSize + lane(), channels() - 1);
      maps[i] = problem_.shortcut.mean.data
                    ? batch_norm_of<T>(problem_.shortcut, channel)
                    : ChannelMap{-load_channel<T>(problem_.epilogue.bias, channel, 0.0f)};
    }
    __syncwarp();
    if (lane() % 4 == 0) memory().octets[lane() / 4] = locate_octet();
#pragma unroll
    for (int i = 0; i < kColumns / kWarpSize; ++i)
      memory().channels[i * kWarpSize + lane()] = {maps[i].mean, maps[i].scale, maps[i].shift};
    __syncwarp();
  }

  __device__ __forceinline__ void write(const Sums& sums) {
    const bool measures = !kExact && launch_.scratch.pieces;
#pragma unroll 1
    for (int first = 0; first < min(channels(), kColumns); first += kPieceChannels) {
      thread_ = fresh(thread_);
      const auto map_of = [&](int i) -> const auto& {
        return memory().channels[first + own_channel(i / kPixels)].elements;
      };
      Values values;
      with_constant<kColumns / kPieceChannels>(first / kPieceChannels, [&](int piece) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          const int row = piece * kRows + i / kPixels;
          values[i] = sums[i % kProducts][row / 2 * 4 + i / kProducts % 2 * 2 + row % 2] - map_of(i)[0];
        }
      });
      if (problem_.shortcut.mean.data) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) values[i] = fmaf(values[i], map_of(i)[1], map_of(i)[2]);
      }
      if (problem_.shortcut.residual) add_residual(values, first);
      apply_activation<kExact>(problem_.epilogue.activation, values);
#pragma unroll
      for (int row = 0; row < kRows && measures; row += 4) measure(values + row * kPixels, first + 4 * row);
      kIsFloat<T> || problem_.epilogue.dtype == DType::kFloat32 ? store<float>(values, first)
                                                                : store<T>(values, first);
    }
    if (measures) DirectWriter(launch_, fresh(index_), of_warps_).merge_warps();
  }

 private:
  __device__ __forceinline__ int lane() const { return thread_ % kWarpSize; }
  __device__ __forceinline__ Memory& memory() const { return of_warps_[thread_ / kWarpSize]; }
  __device__ __forceinline__ int own_channel(int row) const { return row / 2 * 8 + lane() % 4 * 2 + row % 2; }
  // From the tile's first on.
  __device__ __forceinline__ int channels() const {
    return problem_.out_channels - tile_.channel_tile * kColumns;
  }
  __device__ __forceinline__ int first_in_tensor() const {
    return tile_.group * problem_.out_channels + tile_.channel_tile * kColumns;
  }

  __device__ __forceinline__ Stretch locate_octet() const {
    const DirectPlan& plan = launch_.plan;
    const OctetPlace octet(plan, thread_ / 4);
    const int x = (tile_.x + octet.x + plan.padding_x - 1) / kStride, y = tile_.y + octet.y;
    const int end =
        octet.y < plan.rows && y < problem_.y.output ? clamp_to(problem_.x.output - x, kPixels) : 0;
    return {problem_.output_offset(tile_.sample, tile_.z, y, x) +
                first_in_tensor() * problem_.output_strides.channel,
            (1u << end) - 1 & ~0u << clamp_to(-x, kPixels)};
  }

  __device__ __forceinline__ Stretch from_pixel(unsigned pixel) const {
    const Stretch octet = memory().octets[pixel / kPixels];
    return {octet.offset + pixel % kPixels, octet.existing >> pixel % kPixels};
  }

  // Calls `visit(i, offset)` for this lane's vectors that exist, with the index of their first value.
  template <int kWidth, class Visit>
  __device__ __forceinline__ void for_each_vector(int first, Visit visit) const {
    const Stretch own = memory().octets[lane() / 4];
#pragma unroll
    for (int i = 0; i < kValues; i += kWidth) {
      const int channel = first + own_channel(i / kPixels);
      if (channel < channels() && own.existing >> i % kPixels & 1)
        visit(i, own.offset + channel * problem_.output_strides.channel + i % kPixels);
    }
  }

  __device__ __forceinline__ void add_residual(Values& values, int first) const {
    constexpr int kWidth = kPixels < kVectorWidth<T> ? kPixels : kVectorWidth<T>;
    using Words = Vector<uint32_t, kWidth * sizeof(T) / 4>;
    Words loaded[kValues / kWidth] = {};
    for_each_vector<kWidth>(first, [&](int i, int64_t offset) {
      loaded[i / kWidth] =
          *reinterpret_cast<const Words*>(static_cast<const T*>(problem_.shortcut.residual) + offset);
    });
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      values[i] += static_cast<float>(reinterpret_cast<const T*>(loaded + i / kWidth)[i % kWidth]);
  }

  // Of four of this lane's rows. A channel's pivot is the mean of the first octet that has any pixels.
  __device__ __forceinline__ void measure(const float* values, int first) const {
    const uint32_t existing = fresh(memory().octets[lane() / 4].existing);
    const int leader = (__ffs(__ballot_sync(kAllLanes, existing)) - 1 & 28) + lane() % 4;
    const float share = fast_reciprocal(__popc(existing)),
                count = __reduce_add_sync(kAllLanes, __popc(existing)) / 4;
    RunningMoments running[4];
    const auto for_each_value = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kPixels; ++i) {
        if (existing >> i / 4 & 1) visit(running[i % 4], values[i % 4 * kPixels + i / 4]);
      }
    };
    for_each_value([&](RunningMoments& of, float value) { of.pivot = fmaf(value, share, of.pivot); });
    for (RunningMoments& of : running) of.pivot = __shfl_sync(kAllLanes, of.pivot, leader);
    for_each_value([](RunningMoments& of, float value) { of.add(value); });

    float sums[8];
    for (int i = 0; i < 8; ++i) sums[i] = i % 2 ? running[i / 2].squares : running[i / 2].sum;
    const float total = warp_sum_each<8, kWarpSize / 2, 4>(sums);
    __syncwarp();
    memory().channels[first + own_channel(lane() / 8)].elements[2 + lane() / 4 % 2] = total;
#pragma unroll
    for (int row = 0; row < 4 && lane() < 4; ++row)
      Vector<float, 2>{count, running[row].pivot}.store(memory().channels[first + own_channel(row)].elements);
  }

  __device__ __forceinline__ void merge_warps() const {
    const int consumer = thread_ / kWarpgroupSize, column = thread_ % kWarpgroupSize;
    sync_consumer(consumer);
    if (column < min(channels(), kColumns)) {
      const auto for_each_warp = [&](auto visit) {
#pragma unroll
        for (int warp = 0; warp < 4; ++warp) {
          const auto [count, pivot, sum, squares] = of_warps_[4 * consumer + warp].channels[column].elements;
          visit(RunningMoments{pivot, sum, squares}.finish(count));
        }
      };
      const int64_t channel =
          int64_t{tile_.sample} * problem_.groups * problem_.out_channels + first_in_tensor() + column;
      launch_.scratch.pieces[channel * launch_.plan.pieces_of_channel() + tile_.piece + consumer] =
          combine(for_each_warp, [](float&, float&) {});
    }
    sync_consumer(consumer);
  }

  template <class Stored>
  __device__ __forceinline__ void store(const Values& values, int first) const {
    Stored* output = static_cast<Stored*>(problem_.epilogue.output);
    if (!launch_.plan.stores_vectors) return stage(values), store_pixels(output, first);
    if constexpr (kPixels <= kVectorWidth<Stored>) {
      for_each_vector<kPixels>(first, [&](int i, int64_t offset) {
        Vector<Stored, kPixels>::from_floats(values + i).store_global(output + offset);
      });
    } else {
      stage(values), store_quads(output, first);
    }
  }

  // The swizzles keep the lanes' stores clear of bank conflicts.
  __device__ __forceinline__ float* staged(int channel, int pixel) const {
    const int t = channel / 2 % 4;
    return &memory().piece[channel][pixel ^ (kStride == 1 ? t % 2 * 4 + t / 2 * 16 : t * 8)];
  }

  __device__ __forceinline__ void stage(const Values& values) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kValues; i += 4)
      Vector<float, 4>::from_floats(values + i)
          .store(staged(own_channel(i / kPixels), lane() / 4 * kPixels + i % kPixels));
    __syncwarp();
  }

  __device__ __forceinline__ void store_quads(float* output, int first) const {
    const Stretch own = from_pixel(lane() % 16 * 4);
    const int64_t stride = problem_.output_strides.channel;
    const int count = own.existing ? channels() - first - lane() / 16 : 0;
    output += own.offset + (first + lane() / 16) * stride;
#pragma unroll
    for (int i = 0; i < kPieceChannels; i += 2, output += 2 * stride) {
      const auto quad = Vector<float, 4>::load(staged(i + lane() / 16, lane() % 16 * 4));
      if (i < count) quad.store_global(output);
    }
  }

  // A lane takes one pixel of 16 channels, twice.
  template <class Stored>
  __device__ __forceinline__ void store_pixels(Stored* output, int first) const {
    const int64_t stride = problem_.output_strides.channel;
#pragma unroll 1
    for (unsigned index = lane(); index < 2 * kWarpSize; index += kWarpSize) {
      const int pixel = index % kPiecePixels, channel = index / kPiecePixels * 16;
      float column[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) column[i] = staged(i, pixel)[channel * kPiecePixels];
      if (const Stretch own = from_pixel(pixel); own.existing & 1)
        store_strided(output + own.offset + (first + channel) * stride, stride, column,
                      min(channels() - first - channel, 16));
    }
  }

  const ConvProblem& problem_;
  const DirectLaunch& launch_;
  uint32_t index_;
  const DirectTile tile_;
  Memory* of_warps_;
  unsigned thread_ = fresh_thread_index();
};

}  // namespace fusewright::sm90
