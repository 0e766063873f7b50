#include "ops/gemm/tiled.cuh"

void fusewright::launch_plain_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  sm80::launch_gemm<Arithmetic::kSplitFloat32, true>(gemm, plan, execution);
}
