#include "ops/conv/sm90/correlation.h"
#include "planner/cost_class.h"

namespace fusewright::sm90 {
namespace {

constexpr int kStaticSharedBytes = 2 << 10;

Estimate estimate(const CorrelationPlan& plan, const ConvPlan& planes, const Device& device) {
  const WeightGradient& gradient = plan.gradient;
  const DType dtype = gradient.adjoint.dtype;
  const double stages = static_cast<double>(gradient.piece_pixels) / (kChunksOfStrip * vector_width(dtype)),
               outputs = kCorrelationWarps * kChannelsOfJob * plan.taps_of_job * plan.columns;
  const Work work{
      .kernel = dtype == DType::kFloat32 ? CostClass::kCorrelationTf32 : CostClass::kCorrelationHalf,
      .blocks = gradient.blocks(),
      .steps = stages,
      .products = outputs * gradient.piece_pixels,
      .bytes = stages * plan.slot_bytes(),
      .outputs = outputs,
      .memory_bytes = static_cast<double>(planes.input_bytes + plan.packed_bytes())};
  return estimate(work, device) + estimate_pass(CostClass::kStripPacking, plan.packed_bytes()) +
         estimate_reduction(gradient);
}

}  // namespace

Choice<CorrelationPlan> plan_correlation(const ConvProblem& adjoint, const ConvPlan& planes,
                                         const Device& device) {
  const int width = vector_width(adjoint.dtype), positions = kChunksOfStrip * width;
  Choice<CorrelationPlan> choice;
  for (const int taps : {2, 3}) {
    const int64_t reach = int64_t{taps - 1} * planes.x.axis.dilation;
    if (reach > positions) continue;
    for (const int columns : {32, 64, 128}) {
      CorrelationPlan plan{.gradient = fusewright::plan_weight_gradient(adjoint, device, false),
                           .columns = columns,
                           .taps_of_job = taps,
                           .tap_groups = ceil_div(planes.x.axis.kernel, taps),
                           .taps_y = planes.y.axis.kernel,
                           .taps_z = planes.z.axis.kernel,
                           .lines_of_job = kChannelsOfJob / width,
                           // Two lines then lie half of the banks apart.
                           .line_bytes = static_cast<int>(round_up(positions + reach - 4, 8) + 4) * 16,
                           .strips = ceil_div(planes.span, positions)};
      if (correlation_slots(columns) * plan.slot_bytes() + kStaticSharedBytes > device.shared_bytes_per_block)
        continue;
      plan.jobs = plan.tap_groups.value() * plan.taps_y.value() * plan.taps_z.value() *
                  ceil_div(planes.chunks, plan.lines_of_job);
      WeightGradient& gradient = plan.gradient;
      gradient.tiles_m = ceil_div(plan.jobs, kCorrelationWarps),
      gradient.tiles_n = ceil_div(adjoint.out_channels, columns);
      gradient.width = planes.x.pitch, gradient.height = planes.y.pitch, gradient.depth = planes.z.pitch;
      cut_into_pieces(gradient, planes.span, device.multiprocessors, positions);
      const double input_bytes = output_bytes(adjoint);
      if (plan.packed_bytes() <= 1.25 * input_bytes + (16 << 20))
        choice.offer(plan, estimate(plan, planes, device));
    }
  }
  return choice;
}

}  // namespace fusewright::sm90
