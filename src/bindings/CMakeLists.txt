find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# apache-tvm-ffi is only the source of dlpack.h.
find_path(FUSEWRIGHT_DLPACK_DIR dlpack/dlpack.h HINTS ${CMAKE_PREFIX_PATH} ${Python_SITEARCH} PATH_SUFFIXES tvm_ffi/include
          REQUIRED DOC "The folder of dlpack/dlpack.h, version 1.3 or later")

pybind11_add_module(_C NO_EXTRAS module.cpp operators.cpp)
target_include_directories(_C SYSTEM PRIVATE ${FUSEWRIGHT_DLPACK_DIR})
target_link_libraries(_C PRIVATE fusewright::fusewright)
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION .)
