// output = activation(group_norm(pre_activation(conv_transpose2d(input) + bias))), with the convolution's own
// result never leaving the registers (resident.h). The norm is optional.
//
// A first, small kernel packs the weights and parameters by round. In the second, a warpgroup holds up to two
// units. Lane 4 g + t has pixels g and g + 8 of its warp's 16, and columns t, t + 4 and so on. Finished
// values are staged in shared memory as they lie in the output, and TMA stores them during the next round.
//
// Weights come a round ahead by TMA, each slot with an mbarrier. A round has two barriers. The first
// publishes the warps' moments, which in a cluster cross through two mailboxes, and says that the last
// round's output has left. The second says that this round's is staged, and frees its slot.
#include "block/cluster.cuh"
#include "block/sm90/pipeline.cuh"
#include "math/activation.h"
#include "ops/conv_transpose/direct.cuh"
#include "ops/conv_transpose/sm90/chunks.cuh"
#include "ops/conv_transpose/sm90/resident.h"
#include "ops/group_norm/channel_map.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kPackThreads = 128;
constexpr int kSums = kUnitPixels * kUnitColumns / kWarpgroupSize;

using Sums = float[kSums];

struct ResidentLaunch {
  ConvProblem problem;
  GroupNormProblem norm;
  bool normalizes;
  bool reads_chunks;
  ResidentPlan plan;
  char* packed;
};

struct Column {
  int phase_x;
  int phase_y;
  int channel;  // within the round

  __device__ __forceinline__ Column(const ResidentPlan& plan, uint32_t column) {
    phase_x = peel(column, plan.phases_x), phase_y = peel(column, plan.phases_y), channel = column;
  }
};

// Sum i of a lane has its row's pixel and its j-th column. Tables keep a lane's eight columns together.
__device__ __forceinline__ constexpr int row_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of(int i) { return i / 4 * 2 + i % 2; }
__device__ __forceinline__ int table_position(int column) { return column % 4 * 8 + column / 4; }

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    round_packing_kernel(const __grid_constant__ ResidentLaunch launch) {
  const ConvProblem& problem = launch.problem;
  const ResidentPlan& plan = launch.plan;
  uint32_t round = blockIdx.x * (kPackThreads / kWarpSize) + warp_index();
  const int position = peel(round, 2 * plan.steps), tile = peel(round, plan.column_tiles);
  uint32_t shift_y = position;
  const int chunk = peel(shift_y, plan.chunks), shift = shift_y, shift_x = peel(shift_y, plan.shifts_x);
  const int row = lane_index(), in_tile = row / 8 * 8 + row % 2 * 4 + row % 8 / 2;  // row of wgmma's B
  const Column column(plan, tile * kUnitColumns + in_tile);
  const bool exists = column.channel < plan.round_channels && shift < plan.shifts;
  const int channel = exists ? round * plan.round_channels + column.channel : problem.out_channels;
  char* packed = launch.packed + int64_t{round} * plan.round_bytes();
  wait_for_previous_kernel();

  if (position == 0) {
    auto& parameters = reinterpret_cast<ColumnParameters*>(packed + plan.weight_bytes())[tile];
    const Affine affine = exists ? Affine::load<T>(launch.norm, channel) : Affine{};
    const int at = table_position(in_tile);
    parameters.bias[at] = exists ? load_channel<T>(problem.epilogue.bias, channel, 0.0f) : 0.0f;
    parameters.norm_weight[at] = affine.weight, parameters.norm_bias[at] = affine.bias;
  }
  put<BitsOf<T>>(
      weight_chunk<BitsOf<T>>(problem, 0, chunk * kVectorWidth<T>, channel,
                              tap_at_shift(problem.y, column.phase_y, shift_y),
                              tap_at_shift(problem.x, column.phase_x, shift_x)),
      reinterpret_cast<Chunk*>(packed) + (tile * 2 * plan.steps + position) * plan.parts * kUnitColumns + row,
      plan.parts, kUnitColumns, true);
}

template <Arithmetic kArithmetic>
class ResidentBlock {
  using T = ElementOf<kArithmetic>;
  static constexpr bool kExact = kArithmetic == Arithmetic::kSplitFloat32;
  static constexpr int kParts = kExact ? 2 : 1;

  struct Unit {
    int pixel_tile;
    int column_tile;
    uint32_t existing;  // which of this thread's sums are part of the output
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
  }

  __device__ __forceinline__ void run() {
    if (is_in_cluster()) mailboxes_->open(mail_bytes(), 2);
    if (threadIdx.x < 2) ptx::mbarrier_init(tables().round_landed + threadIdx.x, 1);
    fill_column_offsets();
    Unit units[kHeldUnits];
#pragma unroll
    for (int i = 0; i < kHeldUnits; ++i) units[i] = unit_at(warpgroup_index() + i * plan_.warpgroups);
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    wait_for_previous_kernel();
    fetch_round(0);
    load_planes();
    if (is_in_cluster()) mailboxes_->wait_until_all_are_open();
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();

    const int rounds = min(plan_.rounds_of_block, plan_.rounds - first_round_);
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (round + 1 < rounds) fetch_round(round + 1);
      wait_for_phase(tables().round_landed + round % 2, round / 2 % 2);
      run_round(units, round);
    }
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
  }

 private:
  __device__ __forceinline__ void run_round(Unit (&units)[kHeldUnits], int round) {
    Sums held[kHeldUnits];
    RunningMoments running;
    int count = 0;
const auto for_each_unit = [&](auto visit) {
      static_assert(kHeldUnits == 2);
      visit(held[0], units[0]);
      if (units[1].column_tile < plan_.column_tiles) visit(held[1], units[1]);
    };
    for_each_unit([&](Sums& sums, Unit& unit) __attribute__((always_inline)) {
      multiply(sums, unit, round);
      unit.existing = fresh(unit.existing), thread_ = fresh(thread_);  // what follows from them takes registers
      finish(sums, unit, round);
      if (launch_.normalizes) measure(running, count, sums, unit.existing);
    });
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    Moments moments{1.0f};
    launch_.normalizes ? void(moments = merge(running.finish(count), round)) : __syncthreads();

    const GroupStatistics statistics(moments, launch_.norm.eps);
    char* target = output_of_round(round);
    char* staged = memory_ + plan_.staged_offset() + reinterpret_cast<uintptr_t>(target) % 16;
for_each_unit([&](Sums& values, const Unit& unit) __attribute__((always_inline)) {
      if (launch_.normalizes) normalize(values, parameters(round)[unit.column_tile], statistics);
      stage(values, unit, staged);
    });
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    store(target, staged);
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
    return sizeof(ResidentTables) + plan_.input_bytes() + round % 2u * plan_.round_bytes();
  }
  __device__ __forceinline__ const ColumnParameters* parameters(int round) const {
    return reinterpret_cast<ColumnParameters*>(memory_ + slot_offset(round) + plan_.weight_bytes());
  }

  // The row of the output at which a stretch starts.
  __device__ __forceinline__ int first_row(int stretch) const {
    const ConvAxis& y = launch_.problem.y;
    return min(max((plan_.first_step_y + stretch * plan_.rows) * y.stride - y.padding, 0), y.output);
  }

  __device__ __forceinline__ char* output_of_round(int round) const {
    const ConvProblem& problem = launch_.problem;
    const int64_t offset = problem.output_offset(sample_, first_row(stretch_), 0) +
                           (first_round_ + round) * plan_.round_channels * problem.output_strides.channel;
    return static_cast<char*>(problem.epilogue.output) + offset * output_bytes();
  }

  __device__ __forceinline__ int own_pixel(const Unit& unit, int row) const {
    return unit.pixel_tile * kUnitPixels + (thread_ & 96) / 2 + (thread_ & 28) / 4 + 8 * row;
  }
  __device__ __forceinline__ Column own_column(const Unit& unit, int j) const {
    return Column(plan_, unit.column_tile * kUnitColumns + 4 * j + thread_ % 4);
  }
  template <class Value>
  __device__ __forceinline__ Vector<Value, 8> own_entries(const Value* table) const {
    return Vector<Value, 8>::load(table + thread_ % 4 * 8);
  }

  // Of a pixel's first phase in the output.
  __device__ __forceinline__ Position corner_of(int pixel) const {
    const ConvProblem& problem = launch_.problem;
    uint32_t y = pixel;
    const int x = peel(y, plan_.pitch);
    return {(plan_.first_step_y + stretch_ * plan_.rows + static_cast<int>(y)) * problem.y.stride -
                problem.y.padding,
            (plan_.first_step_x + x) * problem.x.stride - problem.x.padding};
  }

  __device__ __forceinline__ void fill_column_offsets() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.column_tiles * kUnitColumns; i += blockDim.x) {
      const Column column(plan_, i);
      tables().column_offsets[i - lane_index() + table_position(lane_index())] =
          column.channel * plan_.staged_stride +
          (column.phase_y * launch_.problem.x.output + column.phase_x) * output_bytes();
    }
  }

  __device__ __forceinline__ Unit unit_at(uint32_t index) const {
    const int pixel_tile = peel(index, plan_.pixel_tiles);
    Unit unit{uniform(pixel_tile), uniform(index), 0};
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const Position corner = corner_of(own_pixel(unit, row_of(i)));
      const Column column = own_column(unit, column_of(i));
      const bool exists = (column.channel < plan_.round_channels) &
                          is_inside(corner.y + column.phase_y, first_row(stretch_ + 1)) &
                          is_inside(corner.x + column.phase_x, launch_.problem.x.output);
      unit.existing |= exists << i;
    }
    return unit;
  }

  __device__ __forceinline__ void load_planes() const {
    using Bits = BitsOf<T>;
    constexpr int kInFlight = 32 / kVectorWidth<T>;
    const ConvProblem& problem = launch_.problem;
    const Bits* image = static_cast<const Bits*>(problem.input) + sample_ * problem.input_strides.outer;
    const int start =
        (plan_.first_step_y + stretch_ * plan_.rows) * plan_.pitch.value() + plan_.first_step_x - plan_.halo;
    Chunk* planes = reinterpret_cast<Chunk*>(memory_ + sizeof(ResidentTables));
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
          put<Bits>(chunks[i], planes + (first + i) * kParts * plan_.line + pixel, kParts, plan_.line,
                    pixel < plan_.line && first + i < plan_.chunks);
      }
    }
  }

  __device__ __forceinline__ void fetch_round(int round) const {
    if (thread_ != 0) return;
    uint64_t* landed = tables().round_landed + round % 2;
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, landed,
                                   plan_.round_bytes());
    copy_bytes(memory_ + slot_offset(round),
               launch_.packed + int64_t{first_round_ + round} * plan_.round_bytes(), plan_.round_bytes(),
               landed);
  }

  // Exact float32 is three TF32 products, as in block/sm80/split.cuh.
  __device__ __forceinline__ void multiply(Sums& sums, const Unit& unit, int round) const {
    constexpr int kChunkBytes = kUnitColumns * 16, kStepBytes = 2 * kParts * kChunkBytes;
    const int line_bytes = plan_.line * 16;
    const OperandBase base(memory_);
    const uint64_t pixels = base.plain_descriptor(sizeof(ResidentTables) + unit.pixel_tile * kUnitPixels * 16,
                                                  kParts * line_bytes);
    uint64_t weights = base.plain_descriptor(slot_offset(round) + unit.column_tile * plan_.steps * kStepBytes,
                                             kParts * kChunkBytes);
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
    pin(sums);
#pragma unroll 1
    for (int first = 0; first < plan_.steps;
         first += kStepsOfBatch, weights = moved(weights, kStepsOfBatch * kStepBytes)) {
      const auto add = [&](Sums& target, int to_pixels, int to_weights, bool keeps) {
#pragma unroll
        for (int step = 0; step < kStepsOfBatch; ++step) {
          wgmma<T>(target, moved(pixels, plan_.step_offsets[first + step] * 16 + to_pixels),
                   moved(weights, step * kStepBytes + to_weights), keeps || step > 0);
        }
      };
      if constexpr (kExact) {
        Sums part = {};
        pin(part);
        wgmma_fence();
        add(part, line_bytes, 0, false), add(part, 0, kChunkBytes, true), add(part, 0, 0, true);
        wgmma_commit();
        wgmma_wait<0>();
        pin(part);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[i] += part[i];
      } else {
        wgmma_fence();
        add(sums, 0, 0, true);
        wgmma_commit();
      }
    }
    wgmma_wait<0>();
    pin(sums);

    const auto bias = own_entries(parameters(round)[unit.column_tile].bias);
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] += bias.elements[column_of(i)];
  }

  // Padding turns an infinity into NaN where the definition has none, and so does splitting a value that is
  // too large or too small. So a NaN is worked out again from the definition.
  __device__ __forceinline__ void finish(Sums& sums, const Unit& unit, int round) const {
    float witness = 0.0f;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) witness = fmaf(sums[i], sums[i + 1], witness);
#pragma unroll 1
    for (int i = 0; isnan(witness) && i < kSums; ++i) {
      float sum = 0.0f;
#pragma unroll
      for (int j = 0; j < kSums; ++j) sum = j == i ? sums[j] : sum;
      if (!isnan(sum) || !(unit.existing >> i & 1)) continue;
      const Position corner = corner_of(own_pixel(unit, row_of(i)));
      const Column column = own_column(unit, column_of(i));
      const int channel = (first_round_ + round) * plan_.round_channels + column.channel;
      sum = direct_sum<T>(launch_.problem, sample_, 0, channel, corner.y + column.phase_y,
                          corner.x + column.phase_x) +
            load_channel<T>(launch_.problem.epilogue.bias, channel, 0.0f);
#pragma unroll
      for (int j = 0; j < kSums; ++j) sums[j] = j == i ? sum : sums[j];
    }
    __syncwarp();
    apply_activation<kExact>(launch_.problem.epilogue.activation, sums);
  }

  __device__ __forceinline__ static void measure(RunningMoments& running, int& count, const Sums& values,
                                                 uint32_t mask) {
    if (count == 0 && mask != 0) {
      const float share = fast_reciprocal(__popc(mask));
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        if (mask >> i & 1) running.pivot = fmaf(values[i], share, running.pivot);
      }
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (mask >> i & 1) running.add(values[i]);
    }
    count += __popc(mask);
  }

  __device__ __forceinline__ Moments merge(const Moments& own, int round) const {
    const Team warp{kWarpSize};
    const int lane = fresh(thread_) % kWarpSize;
    const Moments of_warp = warp.merge(own);
    Moments* parts = tables().of_warp[round % 2];
    Mailbox& mailbox = mailboxes_[round % 2];
    if (is_in_cluster()) {
      if (lane < plan_.stretches)
        mailbox.send(parts + stretch_ * warps() + thread_ / kWarpSize, lane, of_warp);
    } else if (lane == 0) {
      parts[thread_ / kWarpSize] = of_warp;
    }
    __syncthreads();
    if (is_in_cluster()) {
      mailbox.wait_for_delivery(round / 2);
      if (thread_ == 0) mailbox.expect(mail_bytes());
    }
    return warp.merge(parts, plan_.stretches * warps());
  }

  __device__ __forceinline__ void normalize(Sums& values, const ColumnParameters& parameters,
                                            const GroupStatistics& statistics) const {
    const auto weights = own_entries(parameters.norm_weight), biases = own_entries(parameters.norm_bias);
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      values[i] =
          statistics.map_of({weights.elements[column_of(i)], biases.elements[column_of(i)]})(values[i]);
    apply_activation<kExact>(launch_.norm.activation, values);
  }

  __device__ __forceinline__ void stage(const Sums& values, const Unit& unit, char* staged) const {
    const auto columns = own_entries(tables().column_offsets + unit.column_tile * kUnitColumns);
    uint32_t rows[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Position corner = corner_of(own_pixel(unit, row));
      rows[row] =
          fresh(shared_address(staged) +
                ((corner.y - first_row(stretch_)) * launch_.problem.x.output + corner.x) * output_bytes());
    }
    const auto stage_as = [&]<class Out>(Out) {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        store_shared_if(unit.existing & 1u << i, rows[row_of(i)] + columns.elements[column_of(i)],
                        static_cast<Out>(values[i]));
    };
    output_bytes() == sizeof(float) ? stage_as(0.0f) : stage_as(T{});
  }

  // A warp takes a channel. TMA stores its whole 16 bytes, and lanes what is left at either end.
  __device__ __forceinline__ void store(char* first_target, const char* staged) const {
    const int bytes =
        (first_row(stretch_ + 1) - first_row(stretch_)) * launch_.problem.x.output * output_bytes();
    const int lane = thread_ % kWarpSize;
#pragma unroll 1
    for (int channel = uniform_warp_index(); channel < plan_.round_channels; channel += warps()) {
      char* target = first_target + channel * launch_.problem.output_strides.channel * output_bytes();
      const char* source = staged + channel * plan_.staged_stride;
      const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(target) % 16), bytes),
                body = (bytes - head) & -16;
      if (lane == 0 && body > 0) {
        ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, target + head, source + head, body);
        ptx::cp_async_bulk_commit_group();
      }
      const int at = 2 * lane + (2 * lane < head ? 0 : body);
      if (at < bytes)
        *reinterpret_cast<uint16_t*>(target + at) = *reinterpret_cast<const uint16_t*>(source + at);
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
  unsigned thread_ = threadIdx.x;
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
  const int64_t packing_warps = int64_t{plan.rounds} * plan.column_tiles * 2 * plan.steps;
  dispatch_arithmetic(arithmetic_for(problem.dtype, problem.precision), [&]<Arithmetic kArithmetic>() {
    launch<round_packing_kernel<ElementOf<kArithmetic>>>(
        execution, {packing_warps * kWarpSize / kPackThreads, kPackThreads}, resident);
    launch<resident_conv_kernel<kArithmetic>>(
        execution,
        {problem.samples * plan.round_ranges * plan.stretches, dim3(plan.warpgroups * kWarpgroupSize),
         static_cast<int>(plan.shared_bytes()), norm ? plan.stretches : 1},
        resident);
  });
}

}  // namespace fusewright::sm90
