// output[o, p] = sum over the channels i and taps d of  input[i, p + d] * weight[o, i, d],  as planned in
// direct.h. Pixels are wgmma's rows, and come through registers. Output channels are its columns.
//
// Lane 4 g + t loads a window: octet g and a pixel to either side, for its channels of a stage. A product has
// two pixels of every octet, four apart. So a tap along x is only a choice of registers, and a window feeds
// up to twelve products. A tap along y is another row of the patch, whose padding TMA fills in.
//
// The kernel is persistent, and is fed through the ring of block/sm90/pipeline.cuh. Each consumer has half of
// the octets.
//
// Exact float32 is three TF32 products, which float32 adds up for each window. A transposed convolution has
// no padding to multiply. So if a weight is not finite, tiles at the edge add each tap only where it is real.
#include "ops/conv/sm90/direct_writer.cuh"
#include "runtime/tensor_map.h"

namespace fusewright::sm90 {
namespace {

// A lane's ten pixels of each chunk of a stage, as they were loaded.
template <class T>
struct Window {
  static constexpr int kPixels = kOctet + 2;

  uint32_t octets[2][kOctet];  // in 16 bits, one channel's and then the next's
  uint32_t neighbours[2][2];
  uint32_t order_of_left;  // for __byte_perm, on those

  // ptxas drops a mere copy or a repeated instruction, and may then write to registers that wgmma still
  // reads. So each word takes an instruction, which is another one for each `use`, if that is given.
  __device__ __forceinline__ uint32_t word(int chunk, int pixel, int use = -1) const {
    if (pixel == 0 || pixel == kPixels - 1)
      return __byte_perm(neighbours[chunk][pixel > 0], neighbours[chunk][pixel == 0], order_of_left);
    if (kIsFloat<T>) return octets[chunk][pixel - 1] & ~0u << (use < 0 ? 0 : 12 + use);
    const uint32_t first = octets[chunk][(pixel - 1) / 2], second = octets[chunk][(kOctet + pixel - 1) / 2],
                   order = pixel % 2 ? 0x5410 : 0x7632;
    return use > 0 ? __byte_perm(second, first, order ^ 0x4444) : __byte_perm(first, second, order);
  }

  // Words that are made from here on cannot be made earlier.
  __device__ __forceinline__ void pin_all() {
    for (int chunk = 0; chunk < 2; ++chunk) pin(octets[chunk]), pin(neighbours[chunk]);
  }
};

// wgmma's A for each place in the window at which a product can start.
struct Fragments {
  static constexpr int kCount = 4 + kDirectTaps - 1;

  uint32_t at[kCount][4];

  template <class Word>
  __device__ __forceinline__ void take(Word word, int first = 0, int count = kCount) {
#pragma unroll
    for (int start = first; start < first + count; ++start) {
#pragma unroll
      for (int i = 0; i < 4; ++i) at[start][i] = word(i / 2, start + i % 2 * 4);
      pin(at[start]);
    }
  }
};

template <class T>
class WindowReader {
 public:
  __device__ __forceinline__ WindowReader(const DirectPlan& plan, const char* slots)
      : line_bytes_(plan.line_bytes) {
    const int thread = fresh_thread_index();
    const OctetPlace octet(plan, thread / 4);
    const int channel = channel_in_stage<T>(0, thread % 4 * kVectorWidth<T> / 4);
    const int line = min(octet.y, plan.rows - 1) * 2 * kVectorWidth<T> + channel;
    own_ = fresh(shared_address(slots) + line * line_bytes_ + 16 + octet.x * sizeof(T));
    const bool starts_right = thread & (kIsFloat<T> ? 2 : 1);
    order_of_left_ = fresh(starts_right ? 0x7654 : 0x3210);
    for (int i = 0; i < 2; ++i)
      neighbours_[i] = fresh(own_ + (starts_right != i ? kOctet : -1) * int{sizeof(T)});
  }

  // Half of the lanes read the right neighbour first, which halves the bank conflicts.
  __device__ __forceinline__ Window<T> read(int row) const {
    Window<T> window{.order_of_left = order_of_left_};
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      // These stay in uniform registers, which a load adds for free.
      const int line = fresh(row + channel_in_stage<T>(chunk, 0) * line_bytes_),
                next = kIsFloat<T> ? line + 16 : fresh(line + line_bytes_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Chunk loaded = at<Chunk>(own_ + (half ? next : line));
        for (int i = 0; i < 4; ++i) window.octets[chunk][4 * half + i] = loaded.elements[i];
        const uint32_t first = at<BitsOf<T>>(neighbours_[half] + line);
        window.neighbours[chunk][half] =
            kIsFloat<T> ? first : __byte_perm(first, at<BitsOf<T>>(neighbours_[half] + next), 0x5410);
      }
    }
    return window;
  }

 private:
  template <class Value>
  __device__ __forceinline__ static Value at(uint32_t address) {
    return *static_cast<const Value*>(__cvta_shared_to_generic(address));
  }

  int line_bytes_;
  uint32_t own_;
  uint32_t neighbours_[2];
  uint32_t order_of_left_;
};

template <Arithmetic kArithmetic, int kColumns, int kStride>
struct DirectKernel {
  using T = ElementOf<kArithmetic>;
  using Writer = DirectWriter<kArithmetic, kColumns, kStride>;
  using Sums = typename Writer::Sums;
  static constexpr bool kExact = kArithmetic == Arithmetic::kSplitFloat32;
  static constexpr int kChannels = 2 * kVectorWidth<T>, kPartBytes = 2 * kColumns * 16,
                       kTapBytes = (1 + kExact) * kPartBytes,
                       kRowBytes = kDirectTaps * kTapBytes + kExact * 16;

  static constexpr int kProducts = 4 / kStride, kSlots = direct_slots(kStride);

  struct Shared {
    char slots[kSlots][most_direct_slot_bytes(kStride)];
    typename Writer::Memory of_warp[kConsumerWarps];
    RingBarriers<kSlots> barriers;
  };

  const DirectLaunch& launch;
  const ConvProblem& problem;
  const DirectPlan& plan;
  Shared& shared;

  __device__ __forceinline__ void produce(Ring<kSlots>& ring) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
      const DirectTile tile(plan, index);
      const char* weights =
          launch.scratch.weights + int64_t{tile.group * plan.channel_tiles.value() + tile.channel_tile} *
                                       plan.stages * plan.stage_weight_bytes;
#pragma unroll 1
      for (int stage = 0; stage < plan.stages; ++stage, weights += plan.stage_weight_bytes, ring.advance()) {
        const auto [channel, y, z] = corner_of(tile, stage);
        const int corner[] = {tile.x - kVectorWidth<T>, channel, y, z, tile.sample};
        uint64_t* full = ring.acquire(plan.slot_bytes());
        char* slot = shared.slots[ring.slot()];
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, slot, &launch.input, corner, full);
        copy_bytes(slot + plan.patch_bytes, weights, plan.stage_weight_bytes, full);
      }
    }
  }

  // The channel, y and z at which a stage's patch starts in the input.
  __device__ __forceinline__ int3 corner_of(const DirectTile& tile, uint32_t stage) const {
    const int tap_y = kStride == 1 ? 0 : peel(stage, plan.taps_y),
              channel = peel(stage, plan.channel_stages) * kChannels;
    return {tile.group * problem.in_channels + channel,
            tile.y * problem.y.stride - plan.padding_y + tap_y * problem.y.dilation,
            tile.z * problem.z.stride - plan.padding_z + static_cast<int>(stage) * problem.z.dilation};
  }

  __device__ __forceinline__ bool has_non_finite_weight() const {
    int found = 0;
#pragma unroll 4
    for (int row = lane_index(); row < plan.rows_of_weights; row += kWarpSize)
      found |= launch.scratch.is_non_finite[row];
    return uniform(__any_sync(kAllLanes, found));
  }

  __device__ __forceinline__ bool meets_padding(const DirectTile& tile) const {
    const auto leaves = [](int first, int count, const ConvAxis& axis) {
      return first < 0 || first + count + (axis.kernel - 1) * axis.dilation > axis.input;
    };
    return leaves(tile.x - 1, plan.octets.value() * kOctet, problem.x) ||
           leaves(tile.y - plan.padding_y, plan.rows, problem.y) ||
           leaves(tile.z - plan.padding_z, 1, problem.z);
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring) const {
    const bool masks_padding = kStride == 1 && !problem.is_ordinary() && has_non_finite_weight();
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
      Writer(launch, index, shared.of_warp).prepare();
      Sums sums = {};
      if (masks_padding && meets_padding(DirectTile(plan, index))) {
        multiply_apart<true>(sums, index, ring);
      } else if constexpr (kExact) {
        multiply_apart<false>(sums, index, ring);
      } else {
        multiply(sums, ring);
      }
      Writer(launch, fresh(index), shared.of_warp).write(sums);
    }
  }

  __device__ __forceinline__ int taps_of_stage() const { return kStride == 1 ? plan.taps_of_stage : 1; }

  // These two are offsets in the slots.
  __device__ __forceinline__ int patch_row(int slot, int tap_y) const {
    return slot * sizeof(shared.slots[0]) + tap_y * problem.y.dilation * kChannels * plan.line_bytes;
  }
  __device__ __forceinline__ int weights_offset(int slot, int tap_y) const {
    return slot * sizeof(shared.slots[0]) + plan.patch_bytes + tap_y * kRowBytes;
  }

  // The products of one half of the fragments stay in flight while the other half is replaced.
  __device__ __forceinline__ void multiply(Sums& sums, Ring<kSlots>& ring) const {
    constexpr int kHalf = Fragments::kCount / 2;
    const OperandBase base(shared.slots);
    const WindowReader<T> reader(plan, shared.slots[0]);
    Fragments fragments;
    int finished = -1;
    for (auto& of_product : sums) pin(of_product);
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage, finished = ring.slot(), ring.advance()) {
      const int slot = uniform(ring.slot());
      ring.wait_until_full();
#pragma unroll 1
      for (int tap_y = 0; tap_y < taps_of_stage(); ++tap_y) {
        Window<T> window = reader.read(patch_row(slot, tap_y));
        const uint64_t weights = base.plain_descriptor(weights_offset(slot, tap_y), kColumns * 16);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          wgmma_wait<1>();
          window.pin_all();
          fragments.take([&](int chunk, int pixel) { return window.word(chunk, pixel, half); }, half * kHalf,
                         kHalf - half * (kStride - 1));
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < kProducts * kDirectTaps; ++i) {
            const int product = i % kProducts, tap = i / kProducts, start = product * kStride + tap;
            if (start / kHalf == half)
              wgmma<T>(sums[product], fragments.at[start], moved(weights, tap * kTapBytes), true);
          }
          wgmma_commit();
        }
        if (tap_y == 0 && finished >= 0) ring.release(finished);
      }
    }
    wgmma_wait<0>();
    for (auto& of_product : sums) pin(of_product);
    ring.release(finished);
  }

  // Returns what the products must be multiplied by.
  __device__ __forceinline__ static float split(const Window<T>& window, Fragments& high, Fragments& low) {
    sm80::Parts parts[2][Window<T>::kPixels];
    const auto for_each_value = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * Window<T>::kPixels; ++i)
        visit(parts[i % 2][i / 2], __uint_as_float(window.word(i % 2, i / 2)));
    };
    float magnitudes = 0.0f;
    for_each_value(
        [&](sm80::Parts& own, float value) { own = split_lifting_low(value), magnitudes += fabsf(value); });
    const bool is_faint = __all_sync(kAllLanes, magnitudes < kFaint);
    if (is_faint || !(magnitudes < 0x1p127f)) [[unlikely]] {
      for_each_value([&](sm80::Parts& own, float value) {
        own = split_any_lifting_low(value * (is_faint ? kFaintLift : 1.0f));
      });
    }
    high.take([&](int chunk, int pixel) { return parts[chunk][pixel].high; });
    low.take([&](int chunk, int pixel) { return parts[chunk][pixel].low; });
    return is_faint ? 1 / kFaintLift : 1.0f;
  }

  // The sums of some taps for the products from `first` on, from zero.
  template <int kTaps, int kCount>
  __device__ __forceinline__ static void sum_taps(float (&parts)[kCount][kColumns / 2], int first_tap,
                                                  int first, const Fragments& high, const Fragments& low,
                                                  uint64_t weights) {
    const auto add = [&](const Fragments& pixels, int part_of_weights, bool keeps) {
#pragma unroll
      for (int i = 0; i < kTaps * kCount; ++i) {
        const int tap = first_tap + i / kCount;
        wgmma<T>(parts[i % kCount], pixels.at[(first + i % kCount) * kStride + tap],
                 moved(weights, tap * kTapBytes + part_of_weights * kPartBytes), keeps || i >= kCount);
      }
    };
    const auto run = [&](auto issue) {
      for (auto& part : parts) pin(part);
      wgmma_fence(), issue(), wgmma_commit(), wgmma_wait<0>();
      for (auto& part : parts) pin(part);
    };
    if constexpr (kExact) {
      run([&] { add(low, 0, false), add(high, 1, true); });
#pragma unroll
      for (int i = 0; i < kCount * kColumns / 2; ++i) parts[i % kCount][i / kCount] *= 1 / kLowLift;
    }
    run([&] { add(high, 0, kExact); });
  }

  // A bit for each pixel of this lane's window that is part of the input.
  __device__ __forceinline__ uint32_t real_pixels(uint32_t index, int stage, int tap_y) const {
    const DirectTile tile(plan, fresh(index));
    const OctetPlace octet(plan, fresh_thread_index() / 4);
    const int3 corner = corner_of(tile, stage);
    const int x = tile.x + octet.x - 1, y = corner.y + octet.y + tap_y * problem.y.dilation, z = corner.z;
    if (!is_inside(y, problem.y.input) || !is_inside(z, problem.z.input)) return 0;
    return (1u << clamp_to(problem.x.input - x, kOctet + 2)) - 1 & ~0u << clamp_to(-x, kOctet + 2);
  }

  // Short sums, which float32 adds up: each of one window or, if `kMasks`, of one tap in it.
  template <bool kMasks>
  __device__ __forceinline__ void multiply_apart(Sums& sums, uint32_t index, Ring<kSlots>& ring) const {
    constexpr int kTaps = kMasks ? 1 : kDirectTaps, kTogether = kProducts * kColumns <= 128 ? kProducts : 1;
    const OperandBase base(shared.slots);
    const WindowReader<T> reader(plan, shared.slots[0]);
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage, ring.release(ring.slot()), ring.advance()) {
      ring.wait_until_full();
#pragma unroll 1
      for (int tap_y = 0; tap_y < taps_of_stage(); ++tap_y) {
        const uint32_t real = kMasks ? real_pixels(index, stage, tap_y) : ~0u;
        const Window<T> window = reader.read(patch_row(ring.slot(), tap_y));
        Fragments high, low;
        const int weights = weights_offset(uniform(ring.slot()), tap_y);
        float unlift = 1.0f;
        if constexpr (kExact) {
          unlift = split(window, high, low) *
                   *reinterpret_cast<const float*>(shared.slots[0] + weights + kRowBytes - 16);
        } else {
          high.take([&](int chunk, int pixel) { return window.word(chunk, pixel); });
        }
#pragma unroll
        for (int round = 0; round < kDirectTaps / kTaps * kProducts; round += kTogether) {
          const int tap = round / kProducts, first = round % kProducts;
          float parts[kTogether][kColumns / 2];
          sum_taps<kTaps>(parts, tap, first, high, low, base.plain_descriptor(weights, kColumns * 16));
#pragma unroll
          for (int i = 0; i < kTogether * kColumns / 2; ++i) {
            const int product = i / (kColumns / 2), sum = i % (kColumns / 2);
            if (real >> (first + product + tap + sum / 2 % 2 * 4) & 1)
              sums[first + product][sum] = fmaf(parts[product][sum], unlift, sums[first + product][sum]);
          }
        }
      }
    }
  }
};

template <Arithmetic kArithmetic, int kColumns, int kStride>
__global__ void __launch_bounds__(kThreads, 1)
    direct_conv_kernel(const __grid_constant__ DirectLaunch launch) {
  using Kernel = DirectKernel<kArithmetic, kColumns, kStride>;
  extern __shared__ __align__(1024) char memory[];
  const Kernel kernel{launch, launch.problem, launch.plan,
                      *reinterpret_cast<typename Kernel::Shared*>(memory)};
  if (threadIdx.x == kWarpSize) prefetch_map(launch.input);
  run_roles<1, 240>(
      kernel.shared.barriers, kConsumerWarps, [&](auto& ring) { kernel.produce(ring); },
      [&](auto ring, int) __attribute__((always_inline)) { kernel.consume(ring); });
}

CUtensorMap map_input(const ConvProblem& problem, const DirectPlan& plan) {
  const ImageStrides& strides = problem.input_strides;
  const TensorMapAxis axes[] = {
      {problem.x.input, 1, plan.line_bytes / element_bytes(problem.dtype)},
      {int64_t{problem.groups} * problem.in_channels, strides.channel, 2 * vector_width(problem.dtype)},
      {problem.y.input, strides.y, plan.patch_rows, problem.y.stride},
      {problem.z.input, strides.z},
      {problem.samples, strides.outer}};
  return make_tensor_map(problem.input, problem.dtype, axes,
                         {.fetches_ahead = false, .rounds_to_tf32 = plan.parts == 1, .swizzles = false});
}

}  // namespace

void launch_direct_conv(const ConvProblem& problem, const DirectPlan& plan, const DirectScratch& scratch,
                        const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const int64_t blocks = std::min<int64_t>(plan.tiles, execution.device().multiprocessors);
  const DirectLaunch arguments{map_input(problem, plan), problem, plan, scratch};
  dispatch_arithmetic(arithmetic_for(problem.dtype, problem.precision), [&]<Arithmetic kArithmetic>() {
    dispatch_among<1, 2>(problem.x.stride, [&]<int kStride>() {
      dispatch_among<32 * kStride, 64 * kStride>(plan.columns, [&]<int kColumns>() {
        if constexpr (kColumns == 32 * kStride || kArithmetic != Arithmetic::kSplitFloat32)
          launch<direct_conv_kernel<kArithmetic, kColumns, kStride>>(
              execution,
              {blocks, kThreads, sizeof(typename DirectKernel<kArithmetic, kColumns, kStride>::Shared)},
              arguments);
      });
    });
  });
}

}  // namespace fusewright::sm90
