#include "ops/gemm/sm90/half.cuh"

namespace fusewright::sm90 {

void launch_bfloat16_gemm(const GemmLaunch& launch, const Plan& plan, const SecondProduct& up,
                          const Execution& execution) {
  launch_half_gemm<__nv_bfloat16>(launch, plan, up, execution);
}

}  // namespace fusewright::sm90
