// output = activation(group_norm(pre_activation(conv_transpose2d(input) + bias))), with the convolution's own
// result never leaving the registers (resident.h). The norm is optional.
//
// round_packing.cu has laid the weights and parameters out by round. Here a warpgroup holds up to two
// units. Lane 4 g + t has pixels g and g + 8 of its warp's 16, and columns t, t + 4 and so on. Finished
// values are staged in shared memory as they lie in the output, and TMA stores them during the next round.
//
// Weights come a round ahead by TMA, each slot with an mbarrier, and a round's first products start before
// the round before is delivered. Warps post their moments behind an mbarrier or, in a cluster, through two
// mailboxes. The last warp merges them into each column's map. All warps then wait until that is ready and
// the staging is free. The last warpgroup waits for them to stage their values, and starts the stores.
#include "block/cluster.cuh"
#include "block/sm90/pipeline.cuh"
#include "math/activation.h"
#include "ops/conv/sm90/careful.cuh"
#include "ops/conv/sm90/resident.cuh"
#include "ops/group_norm/channel_map.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kSums = kUnitPixels * kUnitColumns / kWarpgroupSize;

constexpr int kChunkBytes = kUnitColumns * 16;  // of weights

using Sums = float[kSums];

template <Arithmetic kArithmetic>
class ResidentBlock {
  using T = ElementOf<kArithmetic>;
  static constexpr bool kExact = kArithmetic == Arithmetic::kSplitFloat32;
  static constexpr int kParts = kExact ? 2 : 1;

  struct Unit {
    int pixel_tile;
    int column_tile;
    uint32_t existing;  // which of this thread's sums are part of the output
    int rows[2];        // in the staged output
  };

  struct Position {
    int y;
    int x;
  };

 public:
  __device__ __forceinline__ ResidentBlock(const ResidentLaunch& launch, char* memory, Mailbox* mailboxes)
      : launch_(launch), plan_(launch.plan), memory_(memory), mailboxes_(mailboxes), sample_(blockIdx.x) {
    stretch_ = peel(sample_, plan_.stretches);
    first_round_ = peel(sample_, plan_.round_ranges) * plan_.rounds_of_block;
    rounds_ = min(plan_.rounds_of_block, plan_.rounds - first_round_);
  }

  __device__ __forceinline__ void run() {
    if (is_in_cluster()) mailboxes_->open(mail_bytes(), 2);
    if (threadIdx.x < 2) ptx::mbarrier_init(tables().round_landed + threadIdx.x, 1);
    if (threadIdx.x == 2) ptx::mbarrier_init(&tables().moments_posted, warps());
    if (threadIdx.x == 3) ptx::mbarrier_init(&tables().values_staged, warps() * kWarpSize);
    if (threadIdx.x == 4) tables().has_tiny_input = false;
    fill_tables();
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    wait_for_previous_kernel();
    fetch_round(0), fetch_round(1);
    const bool is_tiny = load_planes();
    if (kExact && is_tiny) tables().has_tiny_input = true;
    if (is_in_cluster()) mailboxes_->wait_until_all_are_open();
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    run_rounds();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
  }

 private:
  __device__ __forceinline__ void run_rounds() {
    static_assert(kHeldUnits == 2);
    const Unit first = unit_at(warp_ / 4), second = unit_at(warp_ / 4 + plan_.warpgroups);
    const bool has_second = second.column_tile < plan_.column_tiles;
    Sums held[kHeldUnits] = {};
#pragma unroll 1
    for (int round = 0;; ++round) {
      if (round > 0 && launch_.normalizes) merge(round - 1);
      if (round < rounds_) wait_for_phase(tables().round_landed + round % 2, round / 2 % 2);
      Sums sums;
      start_products(sums, first, round, round < rounds_);
      if (round > 0) {
        char* target = output_of_round(round - 1);
        char* staged = memory_ + plan_.staged_offset + reinterpret_cast<uintptr_t>(target) % 16;
        ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
        __syncthreads();
        fetch_round(round + 1);
        stage(held[0], first, staged);
        if (has_second) stage(held[1], second, staged);
        store(target, staged, round - 1);
      }
      wgmma_wait<0>();
      if (round == rounds_) return;

      take_products(held[0], sums, first, round, true);
      start_products(sums, second, round, has_second);
      finish(held[0], first, round);
      RunningMoments running;
      if (launch_.normalizes) running.pivot = pivot_of(held[0], first), measure(running, held[0], first);
      wgmma_wait<0>();
      take_products(held[1], sums, second, round,
                    has_second);  // even if there is none, to end its old values
      if (has_second) {
        finish(held[1], second, round);
        if (launch_.normalizes && !__any_sync(kAllLanes, first.existing))
          running.pivot = pivot_of(held[1], second);
        if (launch_.normalizes) measure(running, held[1], second);
      }
      if (launch_.normalizes)
        post(running, __popc(fresh(first.existing)) + __popc(fresh(second.existing)), round);
    }
  }

  __device__ __forceinline__ bool is_in_cluster() const { return launch_.normalizes && plan_.stretches > 1; }
  __device__ __forceinline__ int warps() const { return plan_.warpgroups * (kWarpgroupSize / kWarpSize); }
  __device__ __forceinline__ int mail_bytes() const { return plan_.stretches * warps() * sizeof(Moments); }
  __device__ __forceinline__ int output_bytes() const {
    return kIsFloat<T> || launch_.problem.epilogue.dtype == DType::kFloat32 ? sizeof(float) : sizeof(T);
  }
  __device__ __forceinline__ ResidentTables& tables() const {
    return *reinterpret_cast<ResidentTables*>(memory_);
  }
  __device__ __forceinline__ int slot_offset(int round) const {
    return plan_.rounds_offset + round % 2u * plan_.round_bytes;
  }
  __device__ __forceinline__ const ColumnParameters* parameters(int round) const {
    return reinterpret_cast<ColumnParameters*>(memory_ + slot_offset(round) + plan_.weight_bytes);
  }

  // The row of the output at which a stretch starts.
  __device__ __forceinline__ int first_row(int stretch) const {
    const ConvAxis& y = launch_.problem.y;
    return min(max((plan_.first_step_y + stretch * plan_.rows) * y.stride - y.padding, 0), y.output);
  }

  __device__ __forceinline__ char* output_of_round(int round) const {
    const ConvProblem& problem = launch_.problem;
    const int64_t offset = problem.output_offset(sample_, 0, first_row(stretch_), 0) +
                           (first_round_ + round) * plan_.round_channels * problem.output_strides.channel;
    return static_cast<char*>(problem.epilogue.output) + offset * output_bytes();
  }

  template <class Value>
  __device__ __forceinline__ Vector<Value, 8> own_entries(const Value* table, int column_tile = 0) const {
    return Vector<Value, 8>::load(table + column_tile * kUnitColumns + threadIdx.x % 4 * 8);
  }

  // The steps (math/conv_phases.h) of one of this thread's pixels.
  __device__ __forceinline__ Position steps_of(const Unit& unit, int row) const {
    uint32_t y =
        unit.pixel_tile * kUnitPixels + warp_ % 4 * 16 + fresh_thread_index() % kWarpSize / 4 + 8 * row;
    const int x = peel(y, plan_.pitch);
    return {plan_.first_step_y + stretch_ * plan_.rows + static_cast<int>(y), plan_.first_step_x + x};
  }

  // Where its first phase lies in the output.
  __device__ __forceinline__ Position corner_of(const Unit& unit, int row) const {
    const ConvAxis &y = launch_.problem.y, &x = launch_.problem.x;
    const Position steps = steps_of(unit, row);
    return {steps.y * y.stride - y.padding, steps.x * x.stride - x.padding};
  }

  __device__ __forceinline__ void fill_tables() const {
    constexpr uint32_t kOutside = 0x7fff;
#pragma unroll 1
    for (int i = threadIdx.x; i < kResidentUnits * kUnitColumns; i += blockDim.x) {
      const Column column(plan_, i);
      const int at = i - lane_index() + table_position(lane_index());
      tables().offsets[at] = column.channel * plan_.staged_stride +
                             (column.phase_y * launch_.problem.x.output + column.phase_x) * output_bytes();
      tables().phases[at] =
          column.channel < plan_.round_channels ? column.phase_y << 16 | column.phase_x : kOutside;
    }
  }

  __device__ __forceinline__ Unit unit_at(uint32_t index) const {
    const int pixel_tile = peel(index, plan_.pixel_tiles), width = launch_.problem.x.output;
    Unit unit{uniform(pixel_tile), uniform(index)};
    const auto phases = own_entries(tables().phases, unit.column_tile);
    const Position corners[] = {corner_of(unit, 0), corner_of(unit, 1)};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const Position& corner = corners[row_of(i)];
      const uint32_t phase = phases.elements[column_of(i)];
      unit.existing |= (is_inside(corner.y + (phase >> 16), first_row(stretch_ + 1)) &
                        is_inside(corner.x + (phase & 0xffff), width))
                       << i;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      unit.rows[row] =
          fresh(((corners[row].y - first_row(stretch_)) * width + corners[row].x) * output_bytes());
    unit.existing = fresh(unit.existing);
    return unit;
  }

  // Returns whether the thread met a tiny value.
  __device__ __forceinline__ bool load_planes() const {
    using Bits = BitsOf<T>;
    constexpr int kInFlight = 32 / kVectorWidth<T>;
    const ConvProblem& problem = launch_.problem;
    const Bits* image = static_cast<const Bits*>(problem.input) + sample_ * problem.input_strides.outer;
    const int start =
        (plan_.first_step_y + stretch_ * plan_.rows) * plan_.pitch.value() + plan_.first_step_x - plan_.halo;
    Chunk* planes = reinterpret_cast<Chunk*>(memory_ + sizeof(ResidentTables));
    bool is_tiny = false;
#pragma unroll 1
    for (int pixel = threadIdx.x; pixel - lane_index() < plan_.line; pixel += blockDim.x) {
      uint32_t y = start + pixel;
      const int x = peel(y, plan_.pitch), row = start + pixel < 0 ? -1 : static_cast<int>(y);
#pragma unroll 1
      for (int first = 0; first < plan_.chunks; first += kInFlight) {
        Chunk chunks[kInFlight];
        const auto load = [&](bool is_dense) {
#pragma unroll
          for (int i = 0; i < kInFlight; ++i)
            chunks[i] = input_chunk(problem, image, (first + i) * kVectorWidth<T>, row, x, is_dense);
        };
        launch_.reads_chunks ? load(true) : load(false);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          is_tiny |= kTiny & put<Bits>(chunks[i], planes + (first + i) * kParts * plan_.line + pixel, kParts,
                                       plan_.line, pixel < plan_.line && first + i < plan_.chunks);
      }
    }
    return is_tiny;
  }

  __device__ __forceinline__ void fetch_round(int round) const {
    if (warp_ != 0 || round >= rounds_ || threadIdx.x != 0) return;
    uint64_t* landed = tables().round_landed + round % 2;
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, landed,
                                   plan_.round_bytes);
    copy_bytes(memory_ + slot_offset(round),
               launch_.packed + int64_t{first_round_ + round} * plan_.round_bytes, plan_.round_bytes, landed);
  }

  // `visit(add)` issues a batch of steps, by calls of `add(sums, to_pixels, to_weights, keeps)`.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Unit& unit, int round, int steps, Visit visit) const {
    constexpr int kStepBytes = 2 * kParts * kChunkBytes;
    const uint64_t pixels = OperandBase(memory_ + sizeof(ResidentTables) + unit.pixel_tile * kUnitPixels * 16)
                                .plain_descriptor(0, kParts * plan_.line * 16);
    uint64_t weights = OperandBase(memory_ + slot_offset(round) + unit.column_tile * plan_.steps * kStepBytes)
                           .plain_descriptor(0, kParts * kChunkBytes);
    steps = uniform(steps);
#pragma unroll 1
    for (int first = 0; first < steps; first += kStepsOfBatch) {
      visit([&](Sums& sums, int to_pixels, int to_weights, bool keeps) __attribute__((always_inline)) {
#pragma unroll
        for (int step = 0; step < kStepsOfBatch; ++step) {
          wgmma<T>(sums, moved(pixels, plan_.step_offsets[first + step] * 16 + to_pixels),
                   moved(weights, step * kStepBytes + to_weights), keeps || step > 0);
        }
      });
      weights = moved(weights, kStepsOfBatch * kStepBytes);
    }
  }

  // They stay in flight. A branch around them would make the compiler wait for each.
  __device__ __forceinline__ void start_products(Sums& sums, const Unit& unit, int round, bool exists) const {
    if constexpr (!kExact) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = 0.0f;
      pin(sums);
      for_each_batch(unit, round, exists ? plan_.steps : 0, [&](auto add) __attribute__((always_inline)) {
        wgmma_fence();
        add(sums, 0, 0, true);
        wgmma_commit();
      });
    }
  }

  // Adds the bias. Exact float32 is three TF32 products, as in block/sm80/split/parts.cuh, and only starts
  // here.
  __device__ __forceinline__ void take_products(Sums& values, Sums& sums, const Unit& unit, int round,
                                                bool exists) const {
    if constexpr (kExact) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = 0.0f;
      for_each_batch(unit, round, exists ? plan_.steps : 0, [&](auto add) {
        Sums part = {};
        pin(part);
        wgmma_fence();
        add(part, plan_.line * 16, 0, false), add(part, 0, kChunkBytes, true), add(part, 0, 0, true);
        wgmma_commit();
        wgmma_wait<0>();
        pin(part);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[i] += part[i];
      });
    }
    pin(sums);
    const auto bias = own_entries(parameters(round)[exists ? unit.column_tile : 0].bias);
#pragma unroll
    for (int i = 0; i < kSums; ++i) values[i] = sums[i] + bias.elements[column_of(i)];
    pin(values);
  }

  // A NaN may be padding's doing, so the warp then takes the careful route, as it does for tiny values.
  __device__ __forceinline__ void finish(Sums& values, const Unit& unit, int round) const {
    float witness = 0.0f;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) witness = fmaf(values[i], values[i + 1], witness);
    const auto* reports = reinterpret_cast<const uint32_t*>(parameters(round)[unit.column_tile].is_tiny);
    const bool has_tiny_weight =
        kExact && __any_sync(kAllLanes, lane_index() < plan_.steps / 2 && reports[lane_index()]);
    if (__any_sync(kAllLanes, isnan(witness)) || has_tiny_weight || (kExact && tables().has_tiny_input))
      multiply_carefully(values, unit, round, has_tiny_weight);
    apply_activation<kExact>(launch_.problem.epilogue.activation, values);
  }

  // See careful.cuh. It takes half of the columns at a time.
  __device__ __forceinline__ void multiply_carefully(Sums& values, const Unit& unit, int round,
                                                     bool has_tiny_weight) const {
    constexpr int kHalf = kSums / 2;
    const int steps = plan_.chunks / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first_entry = unit.column_tile * kUnitColumns + fresh_thread_index() % 4 * 8 + 4 * half;
      const auto bias =
          Vector<float, 4>::load(parameters(round)[unit.column_tile].bias + first_entry % kUnitColumns);
#pragma unroll
      for (int i = 0; i < kHalf; ++i) values[half * kHalf + i] = 0.0f;
#pragma unroll 1
      for (int shift = 0; shift < plan_.shifts; ++shift) {
        const int pixel = unit.pixel_tile * kUnitPixels + warp_ % 4 * 16 + plan_.step_offsets[shift * steps];
        const int step = unit.column_tile * plan_.steps + shift * steps;
        float part[kHalf] = {};
        add_tap<kArithmetic>(
            part,
            {memory_ + sizeof(ResidentTables) + pixel * 16, kParts * plan_.line * 16,
             kExact && tables().has_tiny_input},
            {memory_ + slot_offset(round) + step * 2 * kParts * kChunkBytes + half * kChunkBytes / 2,
             kParts * kChunkBytes, has_tiny_weight},
            steps);
        uint32_t shift_y = shift;
        const int shift_x = peel(shift_y, plan_.shifts_x);
        const auto phases = Vector<uint32_t, 4>::load(tables().phases + fresh(first_entry));
        bool is_real[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const Position own = steps_of(unit, row);
          is_real[row] = is_inside(own.y - shift_y, launch_.problem.y.input) &
                         is_inside(own.x - shift_x, launch_.problem.x.input);
        }
#pragma unroll
        for (int i = 0; i < kHalf; ++i) {
          const uint32_t phase = phases.elements[column_of(i)];
          if (is_real[i / 2 % 2] & plan_.tapped_y.has(phase >> 16, shift_y) &
              plan_.tapped_x.has(phase % kConvMaxStride, shift_x))
            values[half * kHalf + i] += part[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kHalf; ++i) values[half * kHalf + i] += bias.elements[column_of(i)];
    }
  }

  // One for the warp: the mean of its first lane that has any values.
  __device__ __forceinline__ static float pivot_of(const Sums& values, const Unit& unit) {
    const uint32_t mask = fresh(unit.existing);
    const float share = fast_reciprocal(__popc(mask));
    float mean = 0.0f;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (mask >> i & 1) mean = fmaf(values[i], share, mean);
    }
    return __shfl_sync(kAllLanes, mean, __ffs(__ballot_sync(kAllLanes, mask)) - 1);
  }

  __device__ __forceinline__ static void measure(RunningMoments& running, const Sums& values,
                                                 const Unit& unit) {
    const uint32_t mask = fresh(unit.existing);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (mask >> i & 1) running.add(values[i]);
    }
  }

  __device__ __forceinline__ void post(RunningMoments running, int count, int round) const {
    Team{kWarpSize}.sum_in_warp(running.sum, running.squares);
    const Moments moments = running.finish(__reduce_add_sync(kAllLanes, count));
    Moments* parts = tables().of_warp[round % 2];
    if (is_in_cluster()) {
      if (lane_index() < plan_.stretches)
        mailboxes_[round % 2].send(parts + stretch_ * warps() + warp_, lane_index(), moments);
      return;
    }
    if (lane_index() == 0) parts[warp_] = moments, arrive(&tables().moments_posted);
    __syncwarp();
  }

  __device__ __forceinline__ void merge(int round) const {
    if (warp_ != warps() - 1) return;
    if (is_in_cluster()) {
      mailboxes_[round % 2].wait_for_delivery(round / 2);
      __syncwarp();
      if (lane_index() == 0) mailboxes_[round % 2].expect(mail_bytes());
    } else {
      wait_for_phase(&tables().moments_posted, round % 2);
    }
    const GroupStatistics statistics(
        Team{kWarpSize}.merge(tables().of_warp[round % 2], plan_.stretches * warps()), launch_.norm.eps);
    if (lane_index() == 0) tables().mean = statistics.mean;
#pragma unroll 1
    for (int tile = 0; tile < plan_.column_tiles; ++tile) {
      const ColumnParameters& own = parameters(round)[tile];
      const ChannelMap map = statistics.map_of({own.norm_weight[lane_index()], own.norm_bias[lane_index()]});
      tables().scales[tile * kUnitColumns + lane_index()] = map.scale;
      tables().shifts[tile * kUnitColumns + lane_index()] = map.shift;
    }
  }

  __device__ __forceinline__ void stage(Sums& values, const Unit& unit, char* staged) const {
    if (launch_.normalizes) {
      const auto scales = own_entries(tables().scales, unit.column_tile),
                 shifts = own_entries(tables().shifts, unit.column_tile);
      const float mean = tables().mean;
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        values[i] = ChannelMap{mean, scales.elements[column_of(i)], shifts.elements[column_of(i)]}(values[i]);
      apply_activation<kExact>(launch_.norm.activation, values);
    }
    const auto columns = own_entries(tables().offsets, unit.column_tile);
    const uint32_t mask = fresh(unit.existing), start = shared_address(staged);
    const auto stage_as = [&]<class Out>(Out) {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        store_shared_if(mask & 1u << i, start + unit.rows[row_of(i)] + columns.elements[column_of(i)],
                        static_cast<Out>(values[i]));
    };
    output_bytes() == sizeof(float) ? stage_as(0.0f) : stage_as(T{});
  }

  // A warp takes a channel: TMA stores its whole 16 bytes, and lanes what is left at either end.
  __device__ __forceinline__ void store(char* target, const char* staged, int round) const {
    ptx::fence_proxy_async(ptx::space_shared);
    arrive(&tables().values_staged);
    if (warp_ < warps() - 4) return;
    wait_for_phase(&tables().values_staged, round % 2);
    const int bytes =
        (first_row(stretch_ + 1) - first_row(stretch_)) * launch_.problem.x.output * output_bytes();
#pragma unroll 1
    for (int channel = warp_ % 4; channel < plan_.round_channels; channel += 4) {
      char* run = target + channel * launch_.problem.output_strides.channel * output_bytes();
      const char* source = staged + channel * plan_.staged_stride;
      const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(run) % 16), bytes),
                body = (bytes - head) & -16;
      if (lane_index() == 0 && body > 0) {
        ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, run + head, source + head, body);
        ptx::cp_async_bulk_commit_group();
      }
      const int at = 2 * lane_index() + (2 * lane_index() < head ? 0 : body);
      if (at < bytes)
        *reinterpret_cast<uint16_t*>(run + at) = *reinterpret_cast<const uint16_t*>(source + at);
    }
    __syncwarp();
  }

  const ResidentLaunch& launch_;
  const ResidentPlan& plan_;
  char* memory_;
  Mailbox* mailboxes_;
  uint32_t sample_;
  int stretch_;
  int first_round_;
  int rounds_;
  const unsigned warp_ = uniform_warp_index();
};

template <Arithmetic kArithmetic>
__global__ void __launch_bounds__(kResidentWarpgroups* kWarpgroupSize, 1)
    resident_conv_kernel(const __grid_constant__ ResidentLaunch launch) {
  extern __shared__ __align__(128) char memory[];
  __shared__ Mailbox mailboxes[2];
  ResidentBlock<kArithmetic>(launch, memory, mailboxes).run();
}

}  // namespace

void launch_resident_conv(const ConvProblem& problem, const GroupNormProblem* norm, const ResidentPlan& plan,
                          char* packed, const Execution& execution) {
  const ResidentLaunch resident{
      problem, norm ? *norm : GroupNormProblem{}, norm != nullptr, has_chunked_channels(problem), plan,
      packed};
  launch_round_packing(resident, execution);
  dispatch_arithmetic(arithmetic_for(problem.dtype, problem.precision), [&]<Arithmetic kArithmetic>() {
    launch<resident_conv_kernel<kArithmetic>>(
        execution,
        {problem.samples * plan.round_ranges * plan.stretches, dim3(plan.warpgroups * kWarpgroupSize),
         static_cast<int>(plan.shared_bytes()), norm ? plan.stretches : 1},
        resident);
  });
}

}  // namespace fusewright::sm90
