#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "fake_gpu.h"
#include "harness.h"
#include "ops/activation/plan.h"
#include "ops/conv/columns.h"
#include "ops/conv/plan.h"
#include "ops/conv/sm90/resident.h"
#include "ops/gemm/choice.h"
#include "ops/group_norm/plan.h"
#include "ops/rnn/recurrence.h"

using namespace fusewright;

namespace {

DType random_dtype() { return static_cast<DType>(random_bits()() % 3); }

GemmProblem random_product(int64_t limit) {
  GemmProblem problem{.dtype = random_dtype(),
                      .precision = static_cast<Precision>(random_bits()() % 2),
                      .m = random_size(limit),
                      .n = random_size(limit),
                      .k = random_size(limit * 16) - 1};
  const auto operand = [&](int64_t rows) {
    void* data = fake_tensor({}).data;
    return random_bits()() % 2 ? Operand{data, problem.k, 1} : Operand{data, 1, rows};
  };
  problem.a = operand(problem.m), problem.b = operand(problem.n);
  return problem;
}

// The best of what `choose(device)` is offered or, for odd `trial`s, any of it.
template <class Choose>
auto any_plan(Device device, int trial, Choose choose) {
  std::vector<Work> seen;
  device.steering.seen = &seen;
  const auto best = choose(device);
  if (trial % 2 == 0 || seen.empty()) return best;
  device.steering = {.forced = &seen[trial / 2 % seen.size()]};
  return choose(device);
}

}  // namespace

TEST(gemm_plans_fit_every_card) {
  for (Device device : kDevices) {
    for (int trial = 0; trial < 20'000; ++trial) {
      GemmProblem problem = random_product(1 << 17);
      const auto choice =
          any_plan(device, trial, [&](const Device& card) { return plan_gemm(problem, card); });
      const GemmPlan& plan = choice.value().plan;
      if (plan.is_transposed) problem = transposed(problem);
      CHECK(plan.grid.splits >= 1 && plan.grid.splits * plan.grid.split_depth >= problem.k);
      CHECK(plan.grid.split_depth * element_bytes(problem.dtype) % 16 == 0);
      CHECK(std::isfinite(choice->estimate.microseconds));
      CHECK(!plan.in_cluster || (device.hopper && plan.grid.splits <= kMaxCluster));
      const int64_t for_accuracy = (problem.m + problem.n) * problem.k / 5;
      CHECK(!plan.needs_partials() ||
            plan.grid.splits * problem.m * problem.n <= std::max<int64_t>(8 << 20, for_accuracy));
      if (plan.kernel == GemmKernel::kDot) {
        CHECK(plan.threads % 32 == 0 && plan.threads > 0 && plan.threads <= kDotMaxThreads);
      } else if (plan.kernel == GemmKernel::kRegisterFed) {
        CHECK(plan.threads % 32 == 0 && plan.threads > 0 && plan.threads <= kRegisterFedMaxThreads);
        CHECK(plan.grid.tiles_m * kRegisterFedTile >= problem.m &&
              plan.grid.tiles_n * kRegisterFedTile >= problem.n);
      } else if (plan.kernel == GemmKernel::kAxpy) {
        CHECK(plan.grid.tiles_m * plan.rows >= problem.m && problem.b.row_stride == 1);
      } else if (plan.kernel == GemmKernel::kFma) {
        const FmaTile& tile = plan.fma_tile;
        CHECK(tile.shared_bytes(problem.k) <= device.shared_bytes_per_block && plan.grid.splits == 1);
        CHECK(plan.grid.tiles_m * tile.rows() >= problem.m &&
              plan.grid.tiles_n * tile.columns() >= problem.n);
      } else {
        CHECK(plan.tile.shared_bytes() <= device.shared_bytes_per_block);
        CHECK(plan.grid.tiles_m * plan.tile.m >= problem.m && plan.grid.tiles_n * plan.tile.n >= problem.n);
      }
    }
  }
}

TEST(only_blocks_that_fit_count_as_resident) {
  for (const sm80::TileShape tile :
       {sm80::kLargeTile, sm80::kNarrowTile, sm80::kThinTile, sm80::kSmallTile}) {
    CHECK(tile.resident(Arithmetic::kFloat16, kH100) == 2);
    CHECK(tile.resident(Arithmetic::kFloat16, kRtx5090) == 1);
  }
  CHECK(sm80::kLargeTile.resident(Arithmetic::kFloat16, kA100) == 1);
  CHECK(sm80::kSmallTile.resident(Arithmetic::kSplitFloat32, kA100) == 2);
  CHECK(sm80::kNarrowTile.resident(Arithmetic::kSplitFloat32, kH100) == 1);
}

TEST(gemm_blocks_cover_each_tile_and_piece_once) {
  for (int trial = 0; trial < 500; ++trial) {
    GemmProblem problem = random_product(3000);
    problem.batch = {.axes = 1, .count = 3, .sizes = {3}, .strides = {{0, 0, 1}}};
    const GemmLaunch launch{problem, plan_gemm(problem, kH100)->plan.grid};
    std::set<std::tuple<int64_t, int64_t, int64_t, int>> seen;
    int64_t depth = 0;
    for (uint32_t block = 0; block < launch.units(); ++block) {
      const GemmWork work = work_of_unit(launch, block);
      CHECK(work.tile_m < launch.grid.tiles_m && work.tile_n < launch.grid.tiles_n);
      CHECK(seen.emplace(work.offsets.output, work.tile_m, work.tile_n, work.split).second);
      depth += work.depth;
    }
    CHECK(depth == problem.k * launch.units() / launch.grid.splits);
  }
}

TEST(scratch_memory_is_bounded_by_the_operands_and_by_one_gibibyte) {
  int on_hopper = 0, in_panels = 0;
  for (int trial = 0; trial < 40'000; ++trial) {
    GemmProblem problem = random_product(1 << 19);
    const int64_t matrices = trial % 3 ? 1 : 1 + random_size(500), matrices_b = trial % 2 ? matrices : 1;
    if (matrices > 1) {
      const BatchOffsets strides{problem.m * problem.k, matrices_b > 1 ? problem.n * problem.k : 0,
                                 problem.m * problem.n};
      problem.batch = {.axes = 1, .count = matrices, .sizes = {matrices}, .strides = {strides}};
    }
    const int64_t operands =
        (matrices * problem.m + matrices_b * problem.n) * problem.k * element_bytes(problem.dtype);
    if (operands > int64_t{1} << 36 || matrices * problem.m * problem.n > int64_t{1} << 35) continue;
    Prepared notes;
    Execution rehearsal = Execution::rehearsal(kH100, notes);
    enqueue(problem, rehearsal);
    CHECK(static_cast<int64_t>(rehearsal.workspace_bytes()) <=
          std::min<int64_t>(operands / 4 * 5 + 32'000'000, 1 << 30));
    if (const auto choice = sm90::plan_gemm(problem, kH100)) {
      const sm90::Plan* plan = &choice->plan;
      ++on_hopper, in_panels += plan->scratch_bytes > sm90::kMaxOperandScratch;
      CHECK((plan->grid.splits - 1) * plan->grid.split_depth < problem.k);  // its kernels take no empty piece
      CHECK(plan->slots * (plan->tile_m + plan->tile_n) * 128 + 2048 <= kH100.shared_bytes_per_block);
      CHECK(plan->slots <= sm90::kMostSingleTileSlots && plan->cluster <= kMaxCluster);
    }
    CHECK(!sm90::plan_gemm(problem, kRtx5090));
  }
  CHECK(on_hopper > 1000 && in_panels > 10);
}

TEST(elementwise_plans_pair_the_right_elements) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t a = random_size(6), b = random_size(6), c = 4 * random_size(6) - trial % 2;
    Tensor output = fake_tensor({a, b, c}),
           input = fake_tensor({a + trial % 2, b + trial / 2 % 2, c + trial / 4 % 2 * 4});
    if (trial % 3 == 0) std::swap(input.strides[trial % 2], input.strides[2]);
    std::copy_n(output.sizes, 3, input.sizes);
    const Tensor tensors[] = {output, input};
    const ElementwisePlan plan = plan_elementwise(tensors);
    CHECK(plan.vectors * plan.width + plan.tail == a * b * c);
    for (int64_t vector = 0; vector < plan.vectors; ++vector) {
      int64_t rest = vector, to = 0, from = 0;
      for (int axis = 0; axis < plan.rank; ++axis) {
        const int64_t coordinate = peel(rest, plan.sizes[axis]);
        to += coordinate * plan.strides[0][axis], from += coordinate * plan.strides[1][axis];
      }
      CHECK(to == vector * plan.width && from % plan.width == 0);
      CHECK(from ==
            to / (b * c) * input.strides[0] + to / c % b * input.strides[1] + to % c * input.strides[2]);
    }
  }
}

TEST(group_norm_slices_cover_their_groups) {
  for (const Device& device : kDevices) {
    for (int trial = 0; trial < 20'000; ++trial) {
      const int64_t groups = random_size(64), width = random_size(256);
      const GroupNormProblem problem{.samples = random_size(1000),
                                     .channels = groups * width,
                                     .pixels = random_size(1 << 24),
                                     .groups = groups,
                                     .channels_last = trial % 2 == 0,
                                     .input_dtype = random_dtype()};
      const GroupNormPlan plan = plan_group_norm(problem, device, trial % 5 == 0);
      CHECK(plan.shared_bytes + 1024 <= device.shared_bytes_per_block && !(plan.is_single && trial % 5 == 0));
      CHECK(!problem.channels_last || plan.grid.threads >= plan.grid.tile_channels());
      for (const NormGrid& grid : {plan.grid, plan_group_norm_backward({problem}, device)}) {
        CHECK(grid.slices.value() * grid.slice_length >= grid.length && grid.slice_length < 1 << 30);
        CHECK(grid.threads % 32 == 0 && grid.threads <= kNormMaxThreads);
        if (problem.channels_last) {
          CHECK(grid.tiles.value() * grid.tile_channels() >= problem.channels);
          CHECK(grid.tile_channels() <= kNormTileChannels &&
                int{grid.team} * grid.rows.value() <= unsigned(grid.threads));
        } else {
          CHECK(grid.team <= 32 || grid.team == grid.threads);
        }
      }
      const int slices = plan.grid.slices.value();

      CHECK(!plan.is_single || slices <= (device.hopper ? kMaxCluster : 1));
      CHECK(!plan.is_single || !problem.channels_last || plan.grid.tile_channels() % width == 0);
    }
  }
}

TEST(bundled_phases_share_their_inputs) {
  const auto random_axis = [] {
    const auto draw = [](int limit) { return static_cast<int>(random_size(limit)); };
    return ConvAxis{draw(20), draw(50), draw(8), draw(6), draw(4) - 1, draw(2)};
  };
  int bundled = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const ConvProblem problem{.dtype = random_dtype(),
                              .samples = 2,
                              .groups = 1,
                              .in_channels = 20,
                              .out_channels = 30,
                              .y = random_axis(),
                              .x = random_axis()};
    const ConvPlan plan = plan_conv(problem);
    if (plan.is_per_output) continue;
    CHECK(plan.tile.shared_bytes() + 2200 <= kRtx3050.shared_bytes_per_block);  // with the list of pixels
    for (int phase = 0; phase < problem.x.stride; ++phase) {
      const PhaseTaps taps = taps_of_phase(problem.x, phase),
                      first = taps_of_phase(problem.x, phase - phase % plan.bundle);
      CHECK(taps.count == first.count && taps.input_shift == first.input_shift);
      CHECK(taps.count * taps_of_phase(problem.y, 0).count * plan.padded_in_channels <= plan.depth);
    }
    bundled += plan.bundle > 1;
  }
  CHECK(bundled > 0);
}

TEST(resident_convolutions_fit_a_block_and_cover_their_output) {
  int planned = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const auto random_axis = [] {
      const auto draw = [](int limit) { return static_cast<int>(random_size(limit)); };
      ConvAxis axis{draw(100), 0, draw(5), draw(3), 0, 1};
      axis.output = (axis.input - 1) * axis.stride + axis.kernel;
      return axis;
    };
    const GroupNormProblem norm{.channels = 8 * random_size(32), .groups = 8};
    ConvProblem problem{.dtype = random_dtype(),
                        .samples = random_size(500),
                        .groups = 1,
                        .in_channels = static_cast<int>(random_size(200)),
                        .out_channels = static_cast<int>(norm.channels),
                        .y = random_axis(),
                        .x = random_axis(),
                        .scratch_allowed = 28'000'000};
    problem.output_strides = {0, problem.y.output * problem.x.output, 0, problem.x.output, 1};
    const auto choice = any_plan(kH100, trial / 2, [&](const Device& card) {
      return sm90::plan_resident(problem, trial % 2 ? &norm : nullptr, card);
    });
    CHECK(!sm90::plan_resident(problem, nullptr, kRtx5090));
    if (!choice) continue;
    const sm90::ResidentPlan* plan = &choice->plan;
    ++planned;
    CHECK(plan->shared_bytes() < kH100.shared_bytes_per_block && plan->units() <= sm90::kResidentUnits);
    CHECK(plan->rounds * plan->round_channels == problem.out_channels);
    CHECK(plan->rounds_of_block * plan->round_ranges >= plan->rounds);
    CHECK(plan->warpgroups <= sm90::kResidentWarpgroups &&
          plan->warpgroups * sm90::kHeldUnits >= plan->units());
    CHECK(plan->stretches * plan->rows * problem.y.stride >= problem.y.output &&
          (trial % 2 == 0 || plan->stretches <= kMaxCluster));
    CHECK(plan->pixel_tiles * sm90::kUnitPixels >= plan->rows * static_cast<int>(plan->pitch.value()));
  }
  CHECK(planned > 2000);
}

TEST(columns_in_panels_cost_the_sum_of_their_panels) {
  const ConvAxis axis{4, 16, 8, 4, 2, 1};
  const auto time_of = [&](int64_t samples, int64_t scratch_allowed) {
    const ConvProblem problem{.dtype = DType::kFloat16,
                              .samples = samples,
                              .groups = 1,
                              .in_channels = 192,
                              .out_channels = 512,
                              .y = axis,
                              .x = axis,
                              .input_strides = {192 * 16, 16, 16, 4, 1},
                              .weight_strides = {512 * 64, 64, 64, 8, 1},
                              .output_strides = {512 * 256, 256, 256, 16, 1},
                              .scratch_allowed = scratch_allowed};
    return plan_columns(problem, kH100).value().estimate.microseconds;
  };
  constexpr int64_t kForOne = 16 * 512 * 64 * sizeof(float), kAmple = 1 << 30;
  CHECK(time_of(12, 13 * kForOne) == time_of(12, kAmple));
  CHECK(time_of(32, 13 * kForOne) == 4 * time_of(8, kAmple));
  CHECK(time_of(32, 13 * kForOne) > time_of(32, kAmple));
}

TEST(persistent_recurrences_hold_their_weights) {
  for (const Device& device : kDevices) {
    for (int trial = 0; trial < 20'000; ++trial) {
      const Recurrence recurrence{.dtype = random_dtype(),
                                  .precision = static_cast<Precision>(trial % 2),
                                  .kind = static_cast<RnnKind>(trial % 3),
                                  .is_backward = trial % 5 < 2,
                                  .batch = static_cast<int>(random_size(5000)),
                                  .width = static_cast<int>(random_size(1500)),
                                  .direction_count = 1 + trial / 2 % 2};
      const auto choice =
          any_plan(device, trial / 4, [&](const Device& card) { return plan_persistent(recurrence, card); });
      CHECK(choice || recurrence.width > (device.hopper ? 512 : 128) / (trial % 3 ? 2 : 1));
      if (!choice) continue;
      const PersistentPlan* plan = &choice->plan;
      const int cluster = plan->cluster.value();
      CHECK(cluster <= (device.hopper ? kMaxCluster : 1) && cluster <= ceil_div(plan->all_rows, kTileRows));
      CHECK(plan->all_rows >= recurrence.rows() && plan->depth >= recurrence.depth());
      CHECK(cluster * plan->rows() >= plan->all_rows && plan->cells() <= kMostCells);
      CHECK(plan->pieces * plan->spans * kSpanBytes >= plan->depth * element_bytes(recurrence.dtype));
      CHECK(plan->shared_bytes() <= device.shared_bytes_per_block);
      CHECK(!plan->uses_tensor_cores ||
            arithmetic_for(recurrence.dtype, recurrence.precision) != Arithmetic::kSplitFloat32);
    }
  }
}
