# The operator library. It links against neither ONNX Runtime nor Python, and this folder can be
# built alone: cmake -S . -B build -DOPFERRY_BRIDGE=OFF, from the root of the project.
set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/../kernels)
set(headers ${CMAKE_CURRENT_SOURCE_DIR}/../include)

# A fused multiply-add that the compiler chose would make results differ between SIMD paths.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math)

add_library(opferry_ops SHARED
  operators.cc
  ${kernels}/machine.cc
  ${kernels}/scatter_cells.cc
  ${kernels}/scatter_layout.cc
  ${kernels}/scatter_rows.cc
  ${kernels}/variance.cc)
target_include_directories(opferry_ops PRIVATE ${headers} ${kernels})

function(add_simd_path name)
  add_library(opferry_${name} OBJECT ${kernels}/simd/path.cc)
  target_compile_definitions(opferry_${name} PRIVATE OPFERRY_PATH=${name})
  # The loops are unrolled by hand, and -O3 would only make more copies of them.
  target_compile_options(opferry_${name} PRIVATE -O2 ${ARGN})
  target_link_libraries(opferry_ops PRIVATE opferry_${name})
endfunction()

add_simd_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_simd_path(avx2 -mavx2 -mfma)
  add_simd_path(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(opferry_ops PRIVATE OPFERRY_X86)
endif()

install(TARGETS opferry_ops LIBRARY DESTINATION opferry/lib RUNTIME DESTINATION opferry/lib)
install(DIRECTORY ${headers}/ DESTINATION opferry/include)
