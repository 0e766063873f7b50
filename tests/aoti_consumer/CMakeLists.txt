# Runs an AOTInductor package that holds our operators. TORCH_DIR is the folder of libtorch's include and lib.
cmake_minimum_required(VERSION 3.18)
project(aoti_consumer LANGUAGES CXX)

find_package(fusewright 0.1 REQUIRED)

add_executable(aoti_consumer main.cpp)
set_target_properties(aoti_consumer PROPERTIES CXX_STANDARD 20)
target_include_directories(aoti_consumer SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_directories(aoti_consumer PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(aoti_consumer PRIVATE fusewright::torch_ops torch torch_cpu c10)
