# A downstream project on libtorch. TORCH_DIR is the folder of its include and lib.
cmake_minimum_required(VERSION 3.18)
project(torch_consumer LANGUAGES CXX)

find_package(fusewright 0.1 REQUIRED)

add_executable(torch_consumer main.cpp)
set_target_properties(torch_consumer PROPERTIES CXX_STANDARD 20)
target_compile_options(torch_consumer PRIVATE -Wall -Wextra -Werror)
target_include_directories(torch_consumer SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_directories(torch_consumer PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(torch_consumer PRIVATE fusewright::fusewright torch_cpu c10)

if(EXISTS ${TORCH_DIR}/lib/libtorch_cuda.so)
  find_package(CUDAToolkit REQUIRED)
  target_include_directories(torch_consumer SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(torch_consumer PRIVATE -Wl,--no-as-needed torch_cuda c10_cuda)
endif()
