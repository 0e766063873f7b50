# A downstream project: plain C++17, no nvcc, no torch.
cmake_minimum_required(VERSION 3.18)
project(consumer LANGUAGES CXX)

find_package(fusewright 0.1 REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE fusewright::fusewright CUDA::cudart_static)
target_compile_options(consumer PRIVATE -Wall -Wextra -Wpedantic -Werror)
set_target_properties(consumer PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
