#include "ops/gemm/tiled.cuh"

template void fusewright::launch_tiled_gemm<fusewright::Arithmetic::kTf32>(const GemmLaunch&, const GemmPlan&,
                                                                           const Execution&);
