# Picks the CUDA compiler before project(): the one that was asked for, else the system's if it is recent
# enough, else the one that pip installed beside the Python that drives the build.
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  return()
endif()

find_program(system_nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
if(system_nvcc)
  execute_process(COMMAND ${system_nvcc} --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.9)
    set(CMAKE_CUDA_COMPILER ${system_nvcc} CACHE FILEPATH "CUDA compiler")
    return()
  endif()
endif()

if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                  OUTPUT_VARIABLE nvidia_packages ERROR_QUIET)
  find_program(pip_nvcc nvcc PATHS ${nvidia_packages} PATH_SUFFIXES cu13/bin NO_DEFAULT_PATH NO_CACHE)
endif()
if(NOT pip_nvcc)
  message(FATAL_ERROR "fusewright needs nvcc 12.9 or later. Put it on the PATH, set CUDACXX, or run\n"
                      "  pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]'")
endif()

# pip's toolkit keeps its libraries in lib, where nvcc looks in lib64.
cmake_path(GET pip_nvcc PARENT_PATH toolkit_bin)
cmake_path(GET toolkit_bin PARENT_PATH toolkit)
set(CMAKE_CUDA_COMPILER ${pip_nvcc} CACHE FILEPATH "CUDA compiler")
set(CMAKE_CUDA_FLAGS_INIT "-L${toolkit}/lib")
