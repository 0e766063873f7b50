// The passes of Hopper's transposed convolution, with or without a norm after it.
#include "ops/conv_transpose/sm90/resident.h"

namespace fusewright::sm90 {

static const char* route_name(NormFusion fusion) {
  if (fusion == NormFusion::kTwice) return "conv_transpose_sm90_twice";
  return fusion == NormFusion::kMeasure ? "conv_transpose_sm90_measuring" : "conv_transpose_sm90";
}

bool try_enqueue(ConvProblem problem, const GroupNormProblem* norm, double time_to_beat,
                 Execution& execution) {
  constexpr double kNormStartup = 3, kNormBytesPerMicrosecond = 1.7e6;
  const Device& device = execution.device();
  auto plan = plan_conv(problem, device, false);
  if (!plan) return false;
  const double on_planes = microseconds(work_of(problem, *plan), device);
  const double of_norm = norm ? kNormStartup + output_bytes(problem) / kNormBytesPerMicrosecond : 0;
  if (const auto resident = plan_resident(problem, norm, device);
      resident && resident->microseconds < std::min(on_planes, time_to_beat) + of_norm) {
    execution.name_route(norm && resident->stretches > 1 ? "conv_transpose_sm90_resident_cluster"
                                                         : "conv_transpose_sm90_resident");
    Execution::Scratch scratch(execution);
    launch_resident_conv(problem, norm, *resident,
                         scratch.take<char>(int64_t{resident->rounds} * resident->round_bytes), execution);
    return true;
  }
  if (on_planes >= time_to_beat) return false;
  const auto by_sample = norm ? plan_conv(problem, device, true) : std::nullopt;
  const NormFusion fusion = by_sample ? choose_fusion(problem, *by_sample, *norm, device) : NormFusion::kNone;
  const bool measures = fusion == NormFusion::kMeasure || fusion == NormFusion::kTwice;
  if (measures) plan = by_sample;
  const int64_t pieces_of_sample = measures ? norm->channels * plan->pieces_of_channel() : 0;
  if (pieces_of_sample > INT32_MAX) return false;

  // Padding and the low parts of float32 can outgrow the scratch memory. Then the samples go in panels.
  const int64_t of_samples =
      plan->input_bytes + problem.samples * pieces_of_sample * int64_t{sizeof(Moments)};
  const int64_t allowed = problem.scratch_allowed - plan->weight_bytes;
  if (of_samples > allowed) {
    if (problem.samples == 1 || allowed < plan->weight_bytes / 4) return false;
    enqueue_halves(problem, norm, execution);
    return true;
  }

  execution.name_route(route_name(fusion));
  Execution::Scratch scratch(execution);
  const PackedOperands packed{scratch.take<char>(plan->weight_bytes), scratch.take<char>(plan->input_bytes),
                              scratch.take<uint32_t>(plan->words_of_reports())};
  launch_plane_packing(problem, *plan, packed, execution);
  GroupPieces pieces;
  GroupNormProblem rest = norm ? *norm : GroupNormProblem{};
  if (fusion == NormFusion::kApart) std::swap(rest.pre_activation, problem.epilogue.activation);
  if (measures)
    pieces = {scratch.take<Moments>(problem.samples * pieces_of_sample),
              static_cast<int>(pieces_of_sample / norm->groups)};
  launch_conv(problem, *plan, packed, {.stores = fusion != NormFusion::kTwice, .pieces = pieces.data},
              execution);
  if (fusion == NormFusion::kTwice) {
    const ConvOutlet outlet{.of_group = enqueue_merge(*norm, pieces, scratch, execution),
                            .norm = *norm,
                            .group_width = norm->group_width()};
    launch_conv(problem, *plan, packed, outlet, execution);
  } else if (norm) {
    enqueue(rest, execution, pieces);
  }
  return true;
}

}  // namespace fusewright::sm90
