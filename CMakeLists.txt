cmake_minimum_required(VERSION 3.26)
project(opferry LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "opferry's kernels use vector extensions: build them with GCC or Clang.")
endif()
# CI adds CMAKE_COMPILE_WARNING_AS_ERROR, so that a newer compiler's warning stops no installation.
add_compile_options(-Wall -Wextra -Wpedantic)

option(OPFERRY_BRIDGE "Build the bridge to Python kernels, which needs Python's headers" ON)

add_subdirectory(src/native/ops)
if(OPFERRY_BRIDGE)
  add_subdirectory(src/native/bridge)
endif()
