find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS entry.cpp module.cpp)
target_include_directories(_C PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_C PRIVATE fusewright::torch_ops fusewright::fusewright ${CMAKE_DL_LIBS})
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION .)
