// The passes of Hopper's convolution, with or without a norm after it.
#include "ops/conv/sm90/direct.h"
#include "ops/conv/sm90/resident.h"

namespace fusewright::sm90 {

static const char* route_name(const ConvPlan& plan, NormFusion fusion) {
  if (plan.is_stacked) return "conv_sm90_stacked";
  if (fusion == NormFusion::kTwice) return "conv_sm90_twice";
  return fusion == NormFusion::kMeasure ? "conv_sm90_measuring" : "conv_sm90";
}

void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, const ResidentPlan& plan,
             Execution& execution) {
  execution.name_route(norm && plan.stretches > 1 ? "conv_sm90_resident_cluster" : "conv_sm90_resident");
  Execution::Scratch scratch(execution);
  launch_resident_conv(problem, norm, plan, scratch.take<char>(int64_t{plan.rounds} * plan.round_bytes),
                       execution);
}

void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, const DirectPlan& plan,
             Execution& execution) {
  execution.name_route("conv_sm90_direct");
  Execution::Scratch scratch(execution);
  GroupPieces pieces;
  if (norm && plan.measures())
    pieces = {scratch.take<Moments>(problem.samples * norm->channels * plan.pieces_of_channel()),
              static_cast<int>(norm->group_width() * plan.pieces_of_channel())};
  const DirectScratch memory{scratch.take<char>(plan.rows_of_weights * plan.row_bytes()),
                             scratch.take<int>(plan.rows_of_weights), pieces.data};
  launch_direct_packing(problem, plan, memory, execution);
  launch_direct_conv(problem, plan, memory, execution);
  if (norm) enqueue(*norm, execution, pieces);
}

void enqueue(ConvProblem problem, const GroupNormProblem* norm, const PlanesRoute& route,
             Execution& execution) {
  const auto& [plan, fusion, pieces_of_sample, needs_panels] = route;
  if (needs_panels) return enqueue_halves(problem, norm, execution);
  execution.name_route(route_name(plan, fusion));
  Execution::Scratch scratch(execution);
  const PackedOperands packed{scratch.take<char>(plan.weight_bytes), scratch.take<char>(plan.input_bytes),
                              scratch.take<uint32_t>(plan.words_of_reports())};
  launch_plane_packing(problem, plan, packed, execution);
  GroupPieces pieces;
  GroupNormProblem rest = norm ? *norm : GroupNormProblem{};
  if (fusion == NormFusion::kApart) std::swap(rest.pre_activation, problem.epilogue.activation);
  if (pieces_of_sample > 0)
    pieces = {scratch.take<Moments>(problem.samples * pieces_of_sample),
              static_cast<int>(pieces_of_sample / norm->groups)};
  launch_conv(problem, plan, packed, {.stores = fusion != NormFusion::kTwice, .pieces = pieces.data},
              execution);
  if (fusion == NormFusion::kTwice) {
    const ConvOutlet outlet{.of_group = enqueue_merge(*norm, pieces, scratch, execution),
                            .norm = *norm,
                            .group_width = norm->group_width()};
    launch_conv(problem, plan, packed, outlet, execution);
  } else if (norm) {
    enqueue(rest, execution, pieces);
  }
}

}  // namespace fusewright::sm90
