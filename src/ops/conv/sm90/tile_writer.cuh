// The epilogue of Hopper's convolution: bias, shortcut, activation, the norm's moments or its map, the store.
//
// A warp holds 16 channels of a tile, and finishes them in pieces of 64 outputs, called slots. Lane 4 g + t
// computes slots 16 i + 4 t to 16 i + 4 t + 3 of channels g and g + 8. After a trip through the warp's own
// shared memory, neighbouring lanes store neighbouring slots or, channels-last, neighbouring channels. Warps
// synchronise with nobody else.
#pragma once

#include "block/sm90/staging.cuh"
#include "math/activation.h"
#include "ops/conv/shortcut.cuh"
#include "ops/conv/sm90/plan.h"

namespace fusewright::sm90 {

struct ConvLaunch {
  ConvProblem problem;  // as multiplied
  ConvPlan plan;
  PackedOperands packed;
  ConvOutlet outlet;
  ConvAxis x;      // as given
  int phase_bits;  // of an output channel's number, if phases are stacked
};

struct ConvTile {
  int channel_tile;
  int bundle;
  int phase_y;
  int phase_z;
  int group;
  int piece;  // among those of its channels and span
  uint32_t span;
  uint32_t start;  // within the span

  __device__ __forceinline__ ConvTile(const ConvPlan& plan, uint32_t index) {
    channel_tile = peel(index, plan.channel_tiles), bundle = peel(index, plan.bundles);
    phase_y = peel(index, plan.phases_y), phase_z = peel(index, plan.phases_z),
    group = peel(index, plan.groups);
    const int tile = peel(index, plan.tiles_of_span);
    piece =
        ((tile * plan.phases_z.value() + phase_z) * plan.phases_y.value() + phase_y) * plan.bundles.value() +
        bundle;
    span = index, start = tile * plan.tile_pixels();
  }

  // A row of taps is one along z and one along y, with all those along x.
  __device__ __forceinline__ int rows_of_taps(const ConvPlan& plan) const {
    return plan.z.taps[phase_z].count * plan.y.taps[phase_y].count;
  }
};

inline constexpr int kPieceSlots = 64;

// One warp's shared memory.
struct WriterMemory {
  struct alignas(16) Channel {
    float bias;
    ChannelMap map;  // a BatchNorm's or a GroupNorm's
  };

  float piece[16][kPieceSlots];
  Channel channels[16];
};

// Registers have no room for both a shortcut and a GroupNorm, nor does any call have both.
template <Arithmetic kArithmetic, bool kPaired, bool kHasShortcut>
class TileWriter {
  using T = ElementOf<kArithmetic>;
  static constexpr bool kExact = kArithmetic == Arithmetic::kSplitFloat32;
  static constexpr int kPieces = kConvTileOutputs / kPieceSlots,
                       kPiecePixels = kPaired ? kPieceSlots / 2 : kPieceSlots;
  using Sums = float[kConvTileOutputs / 2];
  using Values = float[2 * 16];

 public:
  __device__ __forceinline__ TileWriter(const ConvLaunch& launch, uint32_t tile, WriterMemory& memory)
      : launch_(launch), index_(tile), tile_(launch.plan, tile), memory_(memory) {}

  // Before the products, while the other consumer has its turn.
  __device__ __forceinline__ void load_channels() const {
    const ConvOutlet& outlet = launch_.outlet;
    const int channel = in_tensor(min(first_channel() + lane() % 16, launch_.problem.out_channels - 1));
    WriterMemory::Channel loaded{
        load_channel<T>(launch_.problem.epilogue.bias, channel >> launch_.phase_bits, 0.0f)};
    if constexpr (kHasShortcut) {
      loaded.map = batch_norm_of<T>(launch_.problem.shortcut, channel);
    } else if (outlet.of_group) {
      const Moments moments =
          outlet.of_group[tile_.span * outlet.norm.groups + outlet.group_width.quotient(channel)];
      loaded.map = GroupStatistics(moments, outlet.norm.eps).map_of(Affine::load<T>(outlet.norm, channel));
    }
    __syncwarp();
    if (lane() < 16) memory_.channels[lane()] = loaded;
    __syncwarp();
  }

  __device__ __forceinline__ void write(Sums& sums) {
    const ConvOutlet& outlet = launch_.outlet;
    if (first_channel() >= launch_.problem.out_channels) return;
    RunningMoments running[2];
    int count = 0;
#pragma unroll 1
    for (int piece = 0; piece < kPieces && tile_.start + piece * kPiecePixels < launch_.plan.span; ++piece) {
      thread_ = fresh(thread_) & (kWarpgroupSize - 1);
      if (kHasShortcut && launch_.problem.shortcut.residual) stage_residual(piece);
      Values values;
      with_constant<kPieces>(piece, [&](int constant) {
#pragma unroll
        for (int i = 0; i < 32; ++i)
          values[i] = sums[sum_index(constant, i / 16, i % 16)] + channel_of(i / 16).bias;
      });

      if (kHasShortcut && launch_.problem.shortcut.mean.data) map(values);
      if (kHasShortcut && launch_.problem.shortcut.residual) add_staged(values);
      apply_activation<kExact>(launch_.problem.epilogue.activation, values);
      if (!kHasShortcut && outlet.pieces) measure(running, count, values, existing_values(piece));
      if (!kHasShortcut && outlet.of_group) {
        map(values);
        apply_activation<kExact>(outlet.norm.activation, values);
      }
      if (outlet.stores) store(values, piece);
    }
    if (!outlet.pieces) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Moments own = running[row].finish(count);
      const Moments moments =
          combine([&](auto visit) { visit(own); }, [](float& a, float& b) { Team{4}.sum_in_warp(a, b); });
      const int64_t channel = int64_t{tile_.span} * launch_.problem.groups * launch_.problem.out_channels +
                              in_tensor(own_channel(row));
      if (lane() % 4 == 0 && own_channel(row) < launch_.problem.out_channels)
        outlet.pieces[channel * launch_.plan.pieces_of_channel() +
                      ConvTile(launch_.plan, fresh(index_)).piece] = moments;
    }
  }

 private:
  struct Output {
    uint32_t sample;
    int z;
    int y;
    int x;
    bool exists;
  };

  __device__ __forceinline__ int first_channel() const {
    return tile_.channel_tile * kConvTileChannels + thread_ / kWarpSize * 16;
  }
  __device__ __forceinline__ int own_channel(int row) const { return first_channel() + lane() / 4 + 8 * row; }
  __device__ __forceinline__ const WriterMemory::Channel& channel_of(int row) const {
    return memory_.channels[lane() / 4 + 8 * row];
  }
  __device__ __forceinline__ int lane() const { return thread_ % kWarpSize; }
  __device__ __forceinline__ int in_tensor(int channel) const {
    return tile_.group * launch_.problem.out_channels + channel;
  }

  // Paired, slots alternate between the two phases, and so follow the output.
  __device__ __forceinline__ static constexpr int sum_index(int piece, int row, int i) {
    return kPaired ? i % 2 * 64 + 16 * piece + i / 4 * 4 + 2 * row + i / 2 % 2
                   : 32 * piece + i / 2 * 4 + 2 * row + i % 2;
  }

  __device__ __forceinline__ Output locate(int piece, int slot) const {
    const ConvPlan& plan = launch_.plan;
    const uint32_t pixel = tile_.start + piece * kPiecePixels +
                           (kPaired ? slot / 2 : (slot & 49) + (slot & 2) * 4 + (slot & 12) / 2);
    const int phase_x = kPaired ? 2 * tile_.bundle + slot % 2 : 0;
    uint32_t sample = tile_.span * plan.span + pixel;
    const auto position = [&](const FlatAxis& flat, int phase) -> int {
      return (flat.first_step + peel(sample, flat.pitch)) * flat.axis.stride + phase - flat.axis.padding;
    };
    const int x = position(plan.x, phase_x), y = position(plan.y, tile_.phase_y),
              z = position(plan.z, tile_.phase_z);
    return {sample, z, y, x,
            pixel < plan.span && phase_x < plan.x.axis.stride && is_inside(z, plan.z.axis.output) &&
                is_inside(y, plan.y.axis.output) && is_inside(x, plan.x.axis.output)};
  }

  __device__ __forceinline__ void map(Values& values) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) values[i] = channel_of(i / 16).map(values[i]);
  }

  // It comes the way that results leave.
  __device__ __forceinline__ void stage_residual(int piece) const {
    const ConvProblem& problem = launch_.problem;
    const int64_t stride = problem.output_strides.channel;
    const int first = fresh(first_channel());
    __syncwarp();
#pragma unroll 1
    for (int slot = fresh(lane()); slot < kPieceSlots; slot += kWarpSize) {
      const Output own = locate(piece, slot);
      const int channels = own.exists ? problem.out_channels - first : 0;
      const T* source = static_cast<const T*>(problem.shortcut.residual) +
                        problem.output_offset(own.sample, own.z, own.y, own.x) + in_tensor(first) * stride;
#pragma unroll 8
      for (int row = 0; row < 16; ++row, source += stride)
        *staged<false>(row, slot) = row < channels ? *source : T{};
    }
    __syncwarp();
  }

  __device__ __forceinline__ void add_staged(Values& values) const {
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const auto four =
          Vector<float, 4>::load(staged<false>(lane() / 4 + i / 16 * 8, i % 16 * 4 + lane() % 4 * 4));
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] += four.elements[j];
    }
  }

  // Bit i says whether this lane's value i of each channel is part of the output.
  __device__ __forceinline__ uint32_t existing_values(int piece) const {
    uint32_t mask = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t slots =
          __ballot_sync(kAllLanes, locate(piece, lane() + half * kWarpSize).exists) >> lane() % 4 * 4;
      mask |= ((slots & 0xf) | (slots >> 12 & 0xf0)) << 8 * half;
    }
    return mask;
  }

  __device__ __forceinline__ static void measure(RunningMoments (&running)[2], int& count,
                                                 const Values& values, uint32_t mask) {
    const auto for_each_value = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (mask >> i / 2 & 1) visit(i % 2, values[i % 2 * 16 + i / 2]);
      }
    };
    if (count == 0 && mask != 0) {
      const float share = fast_reciprocal(__popc(mask));
      for_each_value(
          [&](int row, float value) { running[row].pivot = fmaf(value, share, running[row].pivot); });
    }
    for_each_value([&](int row, float value) { running[row].add(value); });
    count += __popc(mask);
  }

  // The swizzles keep both ways of reading clear of bank conflicts.
  template <bool kAlongChannels>
  __device__ __forceinline__ float* staged(int row, int slot) const {
    return &memory_.piece[row][slot ^ row % 2 * 16 ^ (kAlongChannels ? row / 2 * 4 : 0)];
  }

  template <bool kAlongChannels>
  __device__ __forceinline__ void stage(const Values& values) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      Vector<float, 4>::from_floats(values + i)
          .store(staged<kAlongChannels>(lane() / 4 + i / 16 * 8, i % 16 * 4 + lane() % 4 * 4));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(const Values& values, int piece) const {
    const ConvProblem& problem = launch_.problem;
    const int64_t stride = problem.output_strides.channel;
    const int width = launch_.plan.channels_of_store;
    if (kIsFloat<T> && !kPaired && !kHasShortcut && launch_.phase_bits > 0)
      return store_phases(values, piece);
    width ? stage<true>(values) : stage<false>(values);
    const int channels = min(problem.out_channels - first_channel(), 16);
#pragma unroll
    for (int first = 0; first < kPieceSlots; first += kWarpSize) {
      const Output own = locate(piece, first + lane());
      const int64_t offset =
          problem.output_offset(own.sample, own.z, own.y, own.x) + in_tensor(first_channel()) * stride;
      const auto store_as = [&](auto* output) {
        if (width == 0) {
          if (own.exists) store_slot(output + offset, stride, first + lane(), channels);
        } else if (width == 4) {
          store_slots<4>(output, own.exists ? offset : -1, first, channels);
        } else {
          store_slots<1>(output, own.exists ? offset : -1, first, channels);
        }
      };
      if (kIsFloat<T> || problem.epilogue.dtype == DType::kFloat32) {
        store_as(static_cast<float*>(problem.epilogue.output));
      } else {
        store_as(static_cast<T*>(problem.epilogue.output));
      }
    }
  }

  // Neighbouring lanes store neighbouring phases.
  __device__ __forceinline__ void store_phases(const Values& values, int piece) const {
    const ConvProblem& problem = launch_.problem;
    const ConvAxis& axis = launch_.x;
    stage<true>(values);
    const int row = lane() % 16, phase = row & (axis.stride - 1);
    const int width = first_channel() + row < problem.out_channels ? axis.output : 0;
    const int64_t start =
        (in_tensor(first_channel() + row) >> launch_.phase_bits) * problem.output_strides.channel + phase;
#pragma unroll 1
    for (int first = 0; first < kPieceSlots; first += kWarpSize) {
      const Output own = locate(piece, first + lane());
      const int own_x = own.exists ? output_position(axis, 0, own.x + problem.x.padding) : -axis.stride;
      const int64_t own_offset = problem.output_offset(own.sample, own.z, own.y, own_x);
#pragma unroll 4
      for (int i = 0; i < kWarpSize; i += 2) {
        const int slot = i + lane() / 16;
        const int64_t offset = start + __shfl_sync(kAllLanes, own_offset, slot);
        const bool exists = is_inside(__shfl_sync(kAllLanes, own_x, slot) + phase, width);
        const float value = *staged<true>(row, first + slot);
        if (exists) static_cast<float*>(problem.epilogue.output)[offset] = value;
      }
    }
  }

  template <class Stored>
  __device__ __forceinline__ void store_slot(Stored* target, int64_t stride, int slot, int channels) const {
    float column[16];
#pragma unroll
    for (int row = 0; row < 16; ++row) column[row] = *staged<false>(row, slot);
    store_strided(target, stride, column, channels);
  }

  // Of the 32 slots from `first` on. Each lane knows the offset of one, which is negative if it has none.
  template <int kWidth, class Stored>
  __device__ __forceinline__ void store_slots(Stored* output, int64_t own_offset, int first,
                                              int channels) const {
    constexpr int kLanesOfSlot = 16 / kWidth;
    const int channel = lane() % kLanesOfSlot * kWidth;
#pragma unroll 4
    for (int i = 0; i < kLanesOfSlot; ++i) {
      const int slot = (i * kWarpSize + lane()) / kLanesOfSlot;
      const int64_t offset = __shfl_sync(kAllLanes, own_offset, slot);
      float values[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) values[j] = *staged<true>(channel + j, first + slot);
      if (offset >= 0 && channel < channels)
        Vector<Stored, kWidth>::from_floats(values).store(output + offset + channel);
    }
  }

  const ConvLaunch& launch_;
  uint32_t index_;
  const ConvTile tile_;
  WriterMemory& memory_;
  unsigned thread_ = fresh_thread_index() & (kWarpgroupSize - 1);
};

}  // namespace fusewright::sm90
