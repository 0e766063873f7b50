// From attention or its gradients to their launches, and what those and PyTorch's kernel are expected to
// take.
#include "ops/attention/plan.h"

#include <algorithm>

#include "fusewright/attention.h"
#include "planner/choice.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr char kNoKernel[] = "only Hopper has a kernel for attention";

bool has_kernels(const Device& device) { return FUSEWRIGHT_HOPPER && device.hopper; }

double heads_of(const AttentionProblem& problem) {
  return static_cast<double>(problem.samples) * problem.families * problem.members;
}

// Of 64 queries by 64 keys, in one head.
double visible_pairs(const AttentionProblem& problem) {
  const double rows = ceil_div(problem.queries, 64), columns = ceil_div(problem.keys, 64),
               corner = std::min(rows, columns);
  return problem.is_causal ? corner * (corner + 1) / 2 + (rows - corner) * columns : rows * columns;
}

double operand_bytes(const AttentionProblem& problem) {
  return heads_of(problem) * (problem.queries + 1.0 * problem.keys / problem.members) *
         (problem.query.columns + problem.value.columns) * sizeof(float);
}

#if FUSEWRIGHT_HOPPER
using namespace sm90;

int64_t tile_bytes(int width) { return 2 * width * kTileRows * sizeof(float) + sizeof(RowFacts); }

int64_t packed_tiles(const AttentionPanel& panel, const AttentionSide& side, int families) {
  return panel.is_packed && (&side == &panel.keys || panel.problem.is_backward) ? side.first_tile(families, 0)
                                                                                : 0;
}

int64_t packed_bytes(const AttentionPanel& panel, int families) {
  return (packed_tiles(panel, panel.keys, families) + packed_tiles(panel, panel.queries, families)) *
         tile_bytes(panel.width);
}

int64_t all_families(const AttentionProblem& problem) { return problem.samples * problem.families; }

// Padding can outgrow small heads many times over.
int families_of_panel(const AttentionPanel& panel) {
  const int64_t tiles = panel.keys.first_tile(1, 0) + panel.queries.first_tile(1, 0),
                bytes = packed_bytes(panel, 1) + tiles * kTileRows / kRowsOfSummary * sizeof(Summary),
                allowed = std::min(1.25 * operand_bytes(panel.problem) + (28 << 20), 0x1p30),
                most = std::max<int64_t>(std::min(allowed / bytes, (1 << 24) / tiles), 1),
                total = all_families(panel.problem);
  return ceil_div(total, ceil_div(total, most));
}

std::vector<PassPlan> plan_passes(const AttentionPanel& panel, const Device& device) {
  const AttentionProblem& problem = panel.problem;
  std::vector<PassPlan> plans;
  const auto add = [&](AttentionPass pass, const Matrices& first, const Matrices& second) {
    if (!first.data && !second.data) return;
    const AttentionSide& own = owns_queries(pass) ? panel.queries : panel.keys;
    const int units = ceil_div<int>(own.tiles.value(), kTilesOfUnit),
              heads = panel.families * own.members.value();
    const bool is_paired = problem.is_causal && heads * units > device.multiprocessors;
    const int jobs = ceil_div(units, 1 + is_paired);
    plans.push_back({pass, {first, second}, units, is_paired, jobs, heads * jobs});
  };
  const bool joins = problem.grad_key.data && can_join_gradients(panel.width);
  add(AttentionPass::kOutput, {}, problem.is_backward ? Matrices{} : problem.output);
  add(AttentionPass::kGradQuery, problem.grad_query, {});
  add(AttentionPass::kGradKey, problem.grad_key, joins ? problem.grad_value : Matrices{});
  add(AttentionPass::kGradValue, {}, joins ? Matrices{} : problem.grad_value);
  return plans;
}

CostClass class_of(const AttentionPanel& panel, const PassPlan& plan) {
  if (panel.width == 128)
    return needs_slopes(plan.pass) ? CostClass::kAttentionSlopesWide : CostClass::kAttentionWide;
  if (!needs_slopes(plan.pass))
    return panel.is_packed ? CostClass::kAttention : CostClass::kAttentionSplitting;
  return plan.results[1].data ? CostClass::kAttentionJoined : CostClass::kAttentionSlopes;
}

Estimate estimate(const AttentionPanel& panel, const PassPlan& plan, const Device& device) {
  const AttentionProblem& problem = panel.problem;
  const AttentionSide &own = owns_queries(plan.pass) ? panel.queries : panel.keys,
                      &other = owns_queries(plan.pass) ? panel.keys : panel.queries;
  const double pairs = visible_pairs(problem) * other.members.value() / plan.jobs_of_head.value(),
               scores = pairs * kTileRows * kTileRows;
  const Work work{.kernel = class_of(panel, plan),
                  .blocks = plan.jobs,
                  .steps = pairs / std::min<int>(own.tiles.value(), kTilesOfUnit),
                  .products = scores * panel.width,
                  .bytes = (1.0 + plan.is_paired) * kTilesOfUnit * kTileRows * panel.width * sizeof(float),
                  .outputs = scores,
                  .is_ragged = problem.mask.data != nullptr,
                  .memory_bytes = operand_bytes(problem) * panel.families / all_families(problem)};
  return estimate(work, device);
}

// Of the first panel, which is the largest, for all of them.
Estimate estimate(const AttentionPanel& panel, const Device& device) {
  Estimate total = estimate_pass(CostClass::kAttentionPacking, packed_bytes(panel, panel.families));
  for (const PassPlan& plan : plan_passes(panel, device)) total += estimate(panel, plan, device);
  return total * (static_cast<double>(all_families(panel.problem)) / panel.families);
}

AttentionPanel first_panel(const AttentionProblem& problem, bool is_packed) {
  const auto side = [](const Matrices& first, const Matrices& second, int rows, int members) {
    return AttentionSide{{first, second}, rows, ceil_div(rows, kTileRows), members};
  };
  AttentionPanel panel{.problem = problem,
                       .width = static_cast<int>(std::bit_ceil<unsigned>(
                           std::max({problem.query.columns, problem.value.columns, 32}))),
                       .is_packed = is_packed,
                       .families_of_sample = problem.families,
                       .queries = side(problem.query, problem.grad_output, problem.queries, problem.members),
                       .keys = side(problem.key, problem.value, problem.keys, 1)};
  panel.families = families_of_panel(panel);
  return panel;
}

Choice<bool> choose_whether_to_pack(const AttentionProblem& problem, const Device& device) {
  Choice<bool> choice;
  const AttentionPanel packed = first_panel(problem, true);
  choice.offer(true, estimate(packed, device));
  const bool sees_all_keys = !problem.is_causal || packed.keys.tiles.value() <= packed.queries.tiles.value();
  if (!problem.is_backward && sees_all_keys && can_split(AttentionPass::kOutput, packed.width))
    choice.offer(false, estimate(first_panel(problem, false), device));
  return choice;
}

void enqueue(AttentionPanel panel, Execution& execution) {
  const bool is_backward = panel.problem.is_backward;
  Execution::Scratch scratch(execution);
  for (AttentionSide* side : {&panel.keys, &panel.queries}) {
    side->summaries = scratch.take<Summary>(side->first_tile(panel.families, 0) * kTileRows / kRowsOfSummary);
    side->packed = scratch.take<char>(packed_tiles(panel, *side, panel.families) * tile_bytes(panel.width));
  }
  if (is_backward) {
    panel.deltas = scratch.take<double>(panel.queries.first_tile(panel.families, 0) * kTileRows);
    panel.is_redone = scratch.take<bool>(panel.families);
  }
  const std::vector<PassPlan> plans = plan_passes(panel, execution.device());
  if (plans.empty()) return;
  if (panel.is_packed) launch_attention_packing(panel, execution);
  // Forward, the pass itself writes summaries. Backward they are complete, so the passes can be spared.
  if (is_backward) launch_careful_attention(panel, plans, execution);
  for (const PassPlan& plan : plans) launch_attention_pass(panel, plan, execution);
  if (!is_backward) launch_careful_attention(panel, plans, execution);
}

// A rehearsal needs only the first.
void enqueue_panels(AttentionPanel panel, Execution& execution) {
  const int64_t total = all_families(panel.problem), step = panel.families;
  for (int64_t first = 0; first < (execution.is_live() ? total : 1); first += step) {
    panel.first_sample = first / panel.problem.families, panel.first_family = first % panel.problem.families;
    panel.families = std::min(step, total - first);
    enqueue(panel, execution);
  }
}
#endif

}  // namespace

void enqueue(const AttentionProblem& problem, Execution& execution) {
  if (!has_kernels(execution.device())) {
    if (execution.is_live()) fail(StatusCode::kUnsupportedDevice, kNoKernel);
    return execution.name_route(kNoRoute);
  }
#if FUSEWRIGHT_HOPPER
  if (problem.samples == 0) return;
  execution.name_route(problem.is_backward ? "attention_backward_sm90" : "attention_sm90");
  execution.follow([&] { return choose_whether_to_pack(problem, execution.device()); },
                   [&](bool is_packed) { enqueue_panels(first_panel(problem, is_packed), execution); });
#endif
}

// A block of stock's has 64 queries or, in backward, a share of a head's keys.
Stock stock_of(const AttentionProblem& problem, const Device& device) {
  if (!has_kernels(device)) return stock_in_any_case(kNoKernel);
  if (problem.samples == 0) return {};
  const int width = std::max(problem.query.columns, problem.value.columns),
            blocks = ceil_div(problem.is_backward ? problem.keys : problem.queries, 64);
  const double pairs = visible_pairs(problem) / blocks, scores = pairs * 64 * 64;
  const Work work{.kernel = CostClass(static_cast<int>(CostClass::kFusedAttention) + 2 * problem.is_backward +
                                      (width > 64)),
                  .blocks = static_cast<int64_t>(heads_of(problem)) * blocks,
                  .resident = problem.is_backward ? 2 : 3,
                  .steps = pairs,
                  .products = scores * round_up(problem.query.columns, 32),
                  .bytes = 64.0 * width * sizeof(float),
                  .outputs = scores,
                  .is_ragged = problem.mask.data != nullptr,
                  .memory_bytes = operand_bytes(problem)};
  return {{"PyTorch's fused kernel is expected to be about as fast, or faster", estimate(work, device)}};
}

}  // namespace fusewright
