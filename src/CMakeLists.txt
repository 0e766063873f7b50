add_library(fusewright SHARED
  # The slowest files come first, so that the cores finish together.
  ops/conv/tiled.cu
  ops/group_norm/forward.cu
  ops/group_norm/backward.cu
  ops/group_norm/flat_backward.cu
  ops/rnn/persistent.cu
  ops/gemm/tiled_float32.cu
  ops/gemm/tiled_tf32.cu
  ops/gemm/tiled_float16.cu
  ops/gemm/tiled_bfloat16.cu
  ops/conv/weight_gradient.cu
  ops/gemm/register_fed.cu
  ops/activation/activation.cu
  ops/activation/api.cpp
  ops/activation/plan.cpp
  ops/attention/api.cpp
  ops/attention/plan.cpp
  ops/conv/api.cpp
  ops/conv/backward.cpp
  ops/conv/column_spread.cu
  ops/conv/columns.cpp
  ops/conv/describe.cpp
  ops/conv/enqueue.cpp
  ops/conv/packing.cu
  ops/conv/per_output.cu
  ops/conv/plan.cpp
  ops/conv/stock.cpp
  ops/conv/transpose2d_api.cpp
  ops/gemm/aligned_copy.cu
  ops/gemm/api.cpp
  ops/gemm/backward_api.cpp
  ops/gemm/choice.cpp
  ops/gemm/enqueue.cpp
  ops/gemm/epilogue_backward.cu
  ops/gemm/fma.cu
  ops/gemm/matmul_api.cpp
  ops/gemm/plan.cpp
  ops/gemm/dot.cu
  ops/gemm/split_reduction.cu
  ops/gemm/stock.cpp
  ops/gemm/axpy.cu
  ops/group_norm/api.cpp
  ops/group_norm/held_backward.cu
  ops/group_norm/plan.cpp
  ops/group_norm/statistics.cu
  ops/rnn/api.cpp
  ops/rnn/layer.cpp
  ops/rnn/layer_api.cpp
  ops/rnn/narrow.cu
  ops/rnn/recurrence.cpp
  ops/rnn/single_step.cu
  ops/rnn/stepwise.cpp
  ops/rnn/stepwise.cu
  ops/rnn/stock.cpp
  planner/estimate.cpp
  planner/prepared.cpp
  runtime/core.cpp
  runtime/device.cu
  runtime/tensor.cpp)
add_library(fusewright::fusewright ALIAS fusewright)

set(built_for "")
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  string(REGEX REPLACE "-(real|virtual)$" "" number ${architecture})
  if(NOT architecture MATCHES "-virtual$")
    list(APPEND built_for sm_${number})
  endif()
  if(NOT architecture MATCHES "-real$")
    list(APPEND built_for compute_${number})
  endif()
endforeach()
list(JOIN built_for " " architecture_names)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
set_source_files_properties(runtime/core.cpp PROPERTIES COMPILE_DEFINITIONS
  "FUSEWRIGHT_VERSION=\"${PROJECT_VERSION}\";FUSEWRIGHT_CUDA_VERSION=\"${cuda_version}\";FUSEWRIGHT_ARCHITECTURES=\"${architecture_names}\"")
target_compile_definitions(fusewright PRIVATE FUSEWRIGHT_HOPPER=$<IN_LIST:sm_90a,${built_for}>)

if(sm_90a IN_LIST built_for)
  add_library(fusewright_sm90 OBJECT
    ops/conv/sm90/conv.cu
    ops/attention/careful.cu
    ops/attention/packing.cu
    ops/attention/pass.cu
    ops/conv/sm90/correlation.cu
    ops/conv/sm90/correlation_plan.cpp
    ops/conv/sm90/direct.cu
    ops/conv/sm90/direct_packing.cu
    ops/conv/sm90/direct_plan.cpp
    ops/conv/sm90/enqueue.cpp
    ops/conv/sm90/packing.cu
    ops/conv/sm90/plan.cpp
    ops/conv/sm90/resident.cu
    ops/conv/sm90/resident_plan.cpp
    ops/conv/sm90/round_packing.cu
    ops/conv/sm90/strip_packing.cu
    ops/conv/sm90/weight_gradient.cu
    ops/gemm/sm90/single_tile.cu
    ops/gemm/sm90/enqueue.cpp
    ops/gemm/sm90/float.cu
    ops/gemm/sm90/half_bfloat16.cu
    ops/gemm/sm90/half_float16.cu
    ops/gemm/sm90/plan.cpp
    ops/gemm/sm90/inline_split.cu
    ops/gemm/sm90/split_records.cu
    ops/rnn/grid.cu
    runtime/tensor_map.cu)
  set_target_properties(fusewright_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  include(${PROJECT_SOURCE_DIR}/cmake/GenerateWgmma.cmake)
  generate_wgmma(${CMAKE_CURRENT_SOURCE_DIR}/block/sm90/wgmma.inc.in block/sm90/wgmma.inc)
  target_include_directories(fusewright_sm90
    PRIVATE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(fusewright PRIVATE fusewright_sm90)
endif()

target_include_directories(fusewright
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(fusewright INTERFACE cxx_std_17)
target_link_options(fusewright PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(fusewright PROPERTIES SOVERSION 2 CUDA_RUNTIME_LIBRARY Static)
