# The operators, on torch's stable ABI: built against any torch from 2.10, they run under every other.
add_library(torch_ops SHARED
  aten/attention.cpp aten/convolution.cpp aten/group_norm.cpp aten/products.cpp
  activation.cpp attention.cpp conv.cpp gemm.cpp group_norm.cpp instance_norm.cpp layout.cpp library_call.cpp
  registry.cpp rnn.cpp rnn_layer.cpp)
target_compile_definitions(torch_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(torch_ops PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(torch_ops SYSTEM PRIVATE ${FUSEWRIGHT_TORCH_DIR}/include)
target_link_directories(torch_ops PRIVATE ${FUSEWRIGHT_TORCH_DIR}/lib)
target_link_libraries(torch_ops PRIVATE fusewright torch_cpu ${CMAKE_DL_LIBS})
# A program links it only for what it registers.
target_link_options(torch_ops INTERFACE LINKER:--no-as-needed
  PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_target_properties(torch_ops PROPERTIES OUTPUT_NAME fusewright_torch INSTALL_RPATH "$ORIGIN:$ORIGIN/../../torch/lib")
add_library(fusewright::torch_ops ALIAS torch_ops)
install(TARGETS torch_ops EXPORT fusewright LIBRARY DESTINATION lib)

add_subdirectory(aten)
