# One file is both a Python extension and an ORT custom-op library, so the two share their state.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
python_add_library(_bridge MODULE USE_SABI 3.11 WITH_SOABI call.cc module.cc)
target_include_directories(_bridge PRIVATE ../include)
install(TARGETS _bridge LIBRARY DESTINATION opferry/ort)
