cmake_minimum_required(VERSION 3.26)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")

include(cmake/ChooseNvcc.cmake)
include(cmake/ChooseArchitectures.cmake)
project(fusewright VERSION ${version} LANGUAGES CXX CUDA)

option(FUSEWRIGHT_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSEWRIGHT_WARNINGS_AS_ERRORS})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

add_subdirectory(src)
include(cmake/Install.cmake)
if(SKBUILD)
  add_subdirectory(src/bindings)
endif()
