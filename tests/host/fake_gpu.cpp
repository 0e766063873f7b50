#include "fake_gpu.h"

#include "ops/activation/plan.h"
#include "ops/attention/plan.h"
#include "ops/conv/columns.h"
#include "ops/conv/sm90/correlation.h"
#include "ops/conv/sm90/direct.h"
#include "ops/conv/sm90/resident.h"
#include "ops/conv/sm90/weight_gradient.h"
#include "ops/gemm/epilogue_backward.h"
#include "ops/gemm/kernels.h"
#include "ops/gemm/sm90/plan.h"
#include "ops/group_norm/plan.h"
#include "ops/rnn/grid.h"
#include "ops/rnn/layer.h"
#include "ops/rnn/recurrence.h"

namespace fusewright {

static void count(const Execution& execution) { fake_launches += execution.is_live(); }

Device current_device() { return fake_device; }

void launch_activation(const ActivationProblem&, const ElementwisePlan&, const Execution& e) { count(e); }
void launch_dot_gemm(const GemmLaunch&, const GemmPlan&, const SecondProduct&, const Execution& e) {
  count(e);
}
void launch_axpy_gemm(const GemmLaunch&, const GemmPlan&, const Execution& e) { count(e); }
void launch_fma_gemm(const GemmLaunch&, const GemmPlan&, const Execution& e) { count(e); }
void launch_aligned_copies(const AlignedCopies& copies, const Execution& e) {
  if (copies.count > 0) count(e);
}
void launch_register_fed_gemm(const GemmLaunch&, const GemmPlan&, const Execution& e) { count(e); }
void launch_split_reduction(const GemmProblem&, const float*, int, const Execution& e) { count(e); }
void launch_epilogue_backward(const EpilogueBackwardProblem&, const EpilogueBackwardPlan&,
                              const Execution& e) {
  count(e);
}
void launch_group_norm(const GroupNormProblem&, const GroupNormPlan&, GroupPieces, const Moments*,
                       const Execution& e) {
  count(e);
}
void launch_merge_pieces(GroupPieces, int64_t, Moments*, const Execution& e) { count(e); }
void launch_statistics_rounding(const GroupNormProblem&, const RoundedStatistics&, const Execution& e) {
  count(e);
}
void launch_moments_restoring(const GroupNormProblem&, const RoundedStatistics&, const Execution& e) {
  count(e);
}
void launch_flat_backward(const GroupNormBackwardProblem&, const FlatGradientPlan&, GradientSums*,
                          const Execution& e) {
  count(e);
}
void launch_held_backward(const GroupNormBackwardProblem&, const HeldGradientPlan&, GradientSums*,
                          const Execution& e) {
  count(e);
}
void launch_parameter_fold(const GroupNormBackwardProblem&, int64_t, GradientSums*, const Execution& e) {
  count(e);
}
void launch_group_norm_backward(const GroupNormBackwardProblem&, const NormGrid&, GradientSums*,
                                GradientSums*, const Execution& e) {
  count(e);
}
void launch_tiled_weight_gradient(const WeightGradient&, const PackedInput&, const PackedInput&,
                                  const Execution& e) {
  count(e);
}
void launch_per_output_weight_gradient(const WeightGradient&, const Execution& e) { count(e); }
void launch_bias_gradient(const WeightGradient&, bool, const Execution& e) { count(e); }
void launch_persistent(const Recurrence&, const PersistentPlan&, const Execution& e) { count(e); }
void launch_single_step(const RnnArgs&, const Execution& e) { count(e); }
void launch_narrow(const Recurrence&, const NarrowPlan&, const Execution& e) { count(e); }
bool launch_grid(const Recurrence&, const GridPlan&, char*, const Execution& e) { return count(e), true; }
void launch_padding(void*, int64_t, int64_t, const Execution& e) { count(e); }
void launch_turn(const Recurrence&, int, const TurnBuffers&, const Execution& e) { count(e); }
void launch_first_rows(std::span<const int64_t>, int64_t*, const Execution& e) { count(e); }
void launch_per_output_conv(const ConvProblem&, const Execution& e) { count(e); }
void launch_column_sums(const ConvProblem&, const Columns&, const Execution& e) { count(e); }
void launch_column_spread(const ConvProblem&, const Columns&, const Execution& e) { count(e); }
void launch_conv_packing(const ConvProblem&, const ConvPlan&, void*, void*, const Execution& e) { count(e); }
void launch_tiled_conv(const ConvProblem&, const ConvPlan&, const void*, const PackedInput&,
                       const Execution& e) {
  count(e);
}

namespace sm90 {
void launch_float16_gemm(const GemmLaunch&, const Plan&, const SecondProduct&, const Execution& e) {
  count(e);
}
void launch_bfloat16_gemm(const GemmLaunch&, const Plan&, const SecondProduct&, const Execution& e) {
  count(e);
}
void launch_inline_split_gemm(const GemmLaunch&, const Plan&, const Execution& e) { count(e); }
void launch_single_tile_gemm(const GemmLaunch&, const Plan&, const SecondProduct&, const Execution& e) {
  count(e);
}
void launch_split_records(const GemmProblem&, const Records&, const Execution& e) { count(e); }
void launch_float_gemm(const GemmLaunch&, const Plan&, const Records&, const Execution& e) { count(e); }
void launch_plane_packing(const ConvProblem&, const ConvPlan&, const PackedOperands&, const Execution& e) {
  count(e);
}
void launch_channel_sums(const ConvPlan&, const PackedOperands&, const Tensor&, const Execution& e) {
  count(e);
}
void launch_conv(const ConvProblem&, const ConvPlan&, const PackedOperands&, const ConvOutlet&,
                 const Execution& e) {
  count(e);
}
void launch_weight_gradient(const WeightGradient&, const ConvPlan&, const PackedOperands&, const PackedInput&,
                            const Execution& e) {
  count(e);
}
void launch_strip_packing(const CorrelationPlan&, char*, const Execution& e) { count(e); }
void launch_correlation(const CorrelationPlan&, const ConvPlan&, const PackedOperands&, const char*,
                        const Execution& e) {
  count(e);
}
void launch_resident_conv(const ConvProblem&, const GroupNormProblem*, const ResidentPlan&, char*,
                          const Execution& e) {
  count(e);
}
void launch_direct_packing(const ConvProblem&, const DirectPlan&, const DirectScratch&, const Execution& e) {
  count(e);
}
void launch_direct_conv(const ConvProblem&, const DirectPlan&, const DirectScratch&, const Execution& e) {
  count(e);
}
void launch_attention_packing(const AttentionPanel&, const Execution& e) { count(e); }
void launch_attention_pass(const AttentionPanel&, const PassPlan&, const Execution& e) { count(e); }
void launch_careful_attention(const AttentionPanel&, std::span<const PassPlan>, const Execution& e) {
  count(e);
}
}  // namespace sm90

template <Arithmetic>
void launch_tiled_gemm(const GemmLaunch&, const GemmPlan&, const Execution& e) {
  count(e);
}
template void launch_tiled_gemm<Arithmetic::kSplitFloat32>(const GemmLaunch&, const GemmPlan&,
                                                           const Execution&);
template void launch_tiled_gemm<Arithmetic::kTf32>(const GemmLaunch&, const GemmPlan&, const Execution&);
template void launch_tiled_gemm<Arithmetic::kFloat16>(const GemmLaunch&, const GemmPlan&, const Execution&);
template void launch_tiled_gemm<Arithmetic::kBFloat16>(const GemmLaunch&, const GemmPlan&, const Execution&);

}  // namespace fusewright
