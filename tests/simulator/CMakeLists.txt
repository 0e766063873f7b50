# The library's own objects, linked against this stand-in for the CUDA runtime. It lands in
# <build>/simulator under the library's soname, so that LD_PRELOAD puts it in the real one's place.
add_library(fusewright_simulated SHARED
  arithmetic.cpp machine.cpp memory.cpp ptx.cpp runtime.cpp synchronisation.cpp tensor_cores.cpp
  $<TARGET_OBJECTS:fusewright> $<TARGET_OBJECTS:fusewright_sm90>)
target_compile_definitions(fusewright_simulated PRIVATE PTX_FOLDER="${PROJECT_BINARY_DIR}/src")
target_compile_options(fusewright_simulated PRIVATE -fwrapv -ffp-contract=off -frounding-math)
target_include_directories(fusewright_simulated SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_options(fusewright_simulated PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
get_target_property(soversion fusewright SOVERSION)
set_target_properties(fusewright_simulated PROPERTIES
  OUTPUT_NAME fusewright SOVERSION ${soversion} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
add_dependencies(fusewright_simulated fusewright)
