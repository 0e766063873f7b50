# Picks the CUDA compiler before project(): the one that was asked for, else the first that suits of the
# system's and the one that pip installed beside the Python that drives the build.
if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  return()
endif()

# A library runs only on a driver of its own CUDA major or a later one. Where there is no driver, as when an
# image is built, torch's build says which is expected. -I looks past pip's build isolation.
execute_process(COMMAND nvidia-smi OUTPUT_VARIABLE banner ERROR_QUIET)
if(banner MATCHES "CUDA[A-Z ]* Version *: *([0-9]+)")
  set(newest_major ${CMAKE_MATCH_1})
  set(limited_by "the driver supports")
elseif(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -I -c "import torch; print(torch.version.cuda)"
                  OUTPUT_VARIABLE banner ERROR_QUIET)
  if(banner MATCHES "^([0-9]+)\\.")
    set(newest_major ${CMAKE_MATCH_1})
    set(limited_by "no driver was found, and torch was built for")
  endif()
endif()

if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                  OUTPUT_VARIABLE nvidia_packages ERROR_QUIET)
  find_program(pip_nvcc nvcc PATHS ${nvidia_packages} PATH_SUFFIXES cu13/bin NO_DEFAULT_PATH NO_CACHE)
endif()
set(FUSEWRIGHT_TOOLKITS "/usr/local/cuda*" CACHE STRING "A pattern for the folders of CUDA toolkits")
find_program(path_nvcc nvcc PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
file(GLOB installed_nvccs "${FUSEWRIGHT_TOOLKITS}/bin/nvcc")

foreach(nvcc IN LISTS path_nvcc installed_nvccs pip_nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release (([0-9]+)[0-9.]*)")
    continue()
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.9 OR (newest_major AND CMAKE_MATCH_2 GREATER newest_major))
    continue()
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "CUDA compiler")
  if(nvcc STREQUAL pip_nvcc) # pip's toolkit keeps its libraries in lib, where nvcc looks in lib64
    cmake_path(GET nvcc PARENT_PATH toolkit_bin)
    cmake_path(GET toolkit_bin PARENT_PATH toolkit)
    set(CMAKE_CUDA_FLAGS_INIT "-L${toolkit}/lib")
  endif()
  return()
endforeach()

if(newest_major AND newest_major LESS 13)
  message(FATAL_ERROR
    "fusewright needs nvcc 12.9 here: ${limited_by} CUDA ${newest_major}, and pip has no nvcc before 13.\n"
    "  - Install a +cu12 wheel, which needs no compiler; or\n"
    "  - install that nvcc, as by `conda install -c conda-forge cuda-nvcc=12.9`; or\n"
    "  - update the driver; or, to build for another machine, set CUDACXX.")
endif()
message(FATAL_ERROR "fusewright needs nvcc 12.9 or later. Put it on the PATH, set CUDACXX, or run\n"
                    "  pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]'")
