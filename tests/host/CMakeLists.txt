# The library's host code, with launches that are only counted. Needs neither nvcc nor a GPU.
cmake_minimum_required(VERSION 3.26)
project(fusewright_host_tests LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include_directories(${root}/include ${root}/src)
add_compile_options(-O1 -Wall -Wextra -Wno-missing-field-initializers -Werror -fsanitize=undefined -fno-sanitize-recover)
add_compile_definitions(FUSEWRIGHT_HOPPER=1)
add_link_options(-fsanitize=undefined)

file(GLOB library_sources ${root}/src/ops/*/*.cpp ${root}/src/ops/*/sm90/*.cpp ${root}/src/planner/*.cpp
     ${root}/src/runtime/tensor.cpp)
file(GLOB test_sources test_*.cpp)
add_executable(host_tests harness.cpp fake_gpu.cpp ${test_sources} ${library_sources})
add_executable(print_conv_map print_conv_map.cpp)
