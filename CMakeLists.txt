cmake_minimum_required(VERSION 3.26)
project(opferry LANGUAGES NONE)

install(DIRECTORY src/native/include/ DESTINATION opferry/include)

# The kernels use vector extensions, which GCC and Clang have and MSVC lacks. This only looks for
# the program, so that a compiler which is there and fails is still an error.
if(NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE)
  set(candidates c++ g++ clang++)
  if(NOT "$ENV{CXX}" STREQUAL "")
    get_filename_component(candidates "$ENV{CXX}" PROGRAM)
  endif()
  find_program(compiler NAMES ${candidates} NO_CACHE NO_CMAKE_SYSTEM_PATH)
  if(CMAKE_HOST_APPLE AND compiler MATCHES "^/usr/bin/")
    # Without the developer tools, that program only offers to install them.
    execute_process(COMMAND xcode-select -p RESULT_VARIABLE lacks_tools OUTPUT_QUIET ERROR_QUIET)
  endif()
  if(SKBUILD AND (NOT compiler OR lacks_tools))
    message(WARNING "Neither GCC nor Clang was found, so opferry is installed without its plugin.")
    return()
  endif()
  if(compiler AND "$ENV{CXX}" STREQUAL "")
    set(CMAKE_CXX_COMPILER "${compiler}")
  endif()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "opferry's kernels use vector extensions: build them with GCC or Clang.")
endif()
# CI adds CMAKE_COMPILE_WARNING_AS_ERROR, so that a newer compiler's warning stops no installation.
add_compile_options(-Wall -Wextra -Wpedantic)
if(MINGW)
  add_link_options(-static)  # Windows has none of MinGW's own libraries.
endif()

option(OPFERRY_BRIDGE "Build the bridge to Python kernels, which needs Python's headers" ON)

add_subdirectory(src/native/ops)
if(OPFERRY_BRIDGE)
  add_subdirectory(src/native/bridge)
endif()
