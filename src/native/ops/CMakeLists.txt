# The operator library. It links against neither ONNX Runtime nor Python, and this folder can be
# built alone: cmake -S . -B build -DOPFERRY_BRIDGE=OFF, from the root of the project.
set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/../kernels)

# Eigen's headers come from the Python package cmeel-eigen, or else from the system.
find_package(Python QUIET COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "from importlib.metadata import distribution as d; print(d('cmeel-eigen').locate_file(''))"
  OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(EIGEN_HEADERS Eigen/QR HINTS "${site_packages}/cmeel.prefix/include" PATH_SUFFIXES eigen3
  NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
if(NOT EIGEN_HEADERS)
  message(FATAL_ERROR "Eigen's headers were not found. Run 'pip install cmeel-eigen', or name "
    "their folder with -DEIGEN_HEADERS.")
endif()

# A fused multiply-add that the compiler chose would make results differ between SIMD paths.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math)
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # On Windows, GCC spills AVX registers to a stack that it has not aligned for them.
  add_compile_options(-Wa,-muse-unaligned-vector-move)
endif()

add_library(opferry_ops SHARED
  library.cc elementwise.cc linalg.cc order.cc points.cc scatter.cc
  ${kernels}/machine.cc
  ${kernels}/scatter_cells.cc
  ${kernels}/scatter_layout.cc
  ${kernels}/scatter_rows.cc
  ${kernels}/variance.cc)
target_include_directories(opferry_ops PRIVATE ../include ${kernels})
# These need no vectoriser, and would take most of the build's time at -O3.
set_source_files_properties(elementwise.cc linalg.cc points.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
if(WIN32)
  set_target_properties(opferry_ops PROPERTIES PREFIX "")
elseif(LINUX)
  # ONNX Runtime would unload it with each session, and each load keeps its list of operators.
  target_link_options(opferry_ops PRIVATE -Wl,-z,nodelete)
endif()

# A path whose `geometry` is another's takes its linear algebra and point clouds from that one.
function(add_simd_path name geometry)
  add_library(opferry_${name} OBJECT ${kernels}/simd/path.cc)
  if(name STREQUAL geometry)
    target_sources(opferry_${name} PRIVATE
      ${kernels}/linalg/blocked.cc ${kernels}/linalg/path.cc ${kernels}/points/path.cc)
  endif()
  target_compile_definitions(opferry_${name} PRIVATE OPFERRY_PATH=${name}
    OPFERRY_LINALG=${geometry}_linalg OPFERRY_POINTS=${geometry}_points Eigen=Eigen_${name})
  target_include_directories(opferry_${name} SYSTEM PRIVATE ${EIGEN_HEADERS})
  # The loops are unrolled by hand, and -O3 would only make more copies of them.
  target_compile_options(opferry_${name} PRIVATE $<$<CONFIG:Release>:-O2> ${ARGN})
  target_link_libraries(opferry_ops PRIVATE opferry_${name})
endfunction()

set_source_files_properties(${kernels}/linalg/path.cc
  PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fpeel-loops>)

# The linker keeps the first copy of a standard template, so the portable path comes first.
add_simd_path(portable portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" OPFERRY_X86)
if(OPFERRY_X86)
  add_simd_path(avx2 avx2 -mavx2 -mfma)
  add_simd_path(avx512 avx2 -mavx512f -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(opferry_ops PRIVATE OPFERRY_X86)
endif()

install(TARGETS opferry_ops LIBRARY DESTINATION opferry/lib RUNTIME DESTINATION opferry/lib)
