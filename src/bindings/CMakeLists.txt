find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Only torch's headers and libtorch_cpu are needed, so its folder may belong to another Python.
set(FUSEWRIGHT_TORCH_DIR "" CACHE PATH "The torch package to build against (default: that of this Python)")
set(torch_dir ${FUSEWRIGHT_TORCH_DIR})
if(NOT torch_dir)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE torch_dir ERROR_QUIET)
endif()
if(NOT EXISTS ${torch_dir}/include/torch/csrc/stable/c/shim.h)
  message(FATAL_ERROR "fusewright needs torch 2.10 or later: install it, or set FUSEWRIGHT_TORCH_DIR")
endif()

pybind11_add_module(_C NO_EXTRAS module.cpp operators.cpp)
# torch bundles a pybind11 of its own; ours must come first.
target_include_directories(_C SYSTEM PRIVATE ${pybind11_INCLUDE_DIR} ${torch_dir}/include)
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(_C PRIVATE fusewright ${torch_dir}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL LINKER:--allow-shlib-undefined)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION .)
