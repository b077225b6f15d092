# One file is both a Python extension and an ORT custom-op library, so the two share their state.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
python_add_library(_bridge MODULE USE_SABI 3.11 WITH_SOABI call.cc module.cc)
target_include_directories(_bridge PRIVATE ../include)
target_include_directories(_bridge SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_definitions(_bridge PRIVATE
  NPY_TARGET_VERSION=NPY_2_0_API_VERSION NPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION)
install(TARGETS _bridge LIBRARY DESTINATION opferry/ort)
