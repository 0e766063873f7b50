// The passes of Hopper's transposed convolution, with or without a norm after it.
#include "ops/conv_transpose/sm90/resident.h"

namespace fusewright::sm90 {

static const char* route_name(NormFusion fusion) {
  if (fusion == NormFusion::kNone) return "conv_transpose_sm90";
  return fusion == NormFusion::kTwice ? "conv_transpose_sm90_twice" : "conv_transpose_sm90_measuring";
}

bool try_enqueue(const ConvProblem& problem, const GroupNormProblem* norm, Execution& execution) {
  auto plan = plan_conv(problem, execution.device(), norm != nullptr);
  if (!plan) return false;
  if (const auto resident = plan_resident(problem, norm, execution.device());
      resident &&
      resident->microseconds < microseconds(problem, *plan, norm != nullptr, execution.device())) {
    execution.name_route(norm && resident->stretches > 1 ? "conv_transpose_sm90_resident_cluster"
                                                         : "conv_transpose_sm90_resident");
    Execution::Scratch scratch(execution);
    launch_resident_conv(problem, norm, *resident,
                         scratch.take<char>(int64_t{resident->rounds} * resident->round_bytes), execution);
    return true;
  }
  if (is_faster_portable(problem, *plan, execution.device())) return false;
  const NormFusion fusion = norm ? choose_fusion(problem, *plan) : NormFusion::kNone;
  if (norm && fusion == NormFusion::kNone) plan = plan_conv(problem, execution.device(), false);
  const int64_t pieces_of_sample =
      fusion == NormFusion::kNone ? 0 : norm->channels * plan->pieces_of_channel();
  if (pieces_of_sample > INT32_MAX) return false;

  // Padding and the low parts of float32 can outgrow the scratch memory. Then the samples go in panels.
  const int64_t of_samples =
      plan->input_bytes + problem.samples * pieces_of_sample * int64_t{sizeof(Moments)};
  const int64_t allowed = problem.scratch_allowed - plan->weight_bytes;
  if (of_samples > allowed) {
    if (problem.samples == 1 || allowed <= 0) return false;
    enqueue_halves(problem, norm, execution);
    return true;
  }

  execution.name_route(route_name(fusion));
  Execution::Scratch scratch(execution);
  const PackedOperands packed{scratch.take<char>(plan->weight_bytes), scratch.take<char>(plan->input_bytes)};
  launch_plane_packing(problem, *plan, packed, execution);
  GroupPieces pieces;
  if (fusion != NormFusion::kNone)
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
    enqueue(*norm, execution, pieces);
  }
  return true;
}

}  // namespace fusewright::sm90
