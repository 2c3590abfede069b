# The operators use PyTorch's stable ABI and no Python API, so one binary serves every Python and
# every PyTorch from 2.10 on.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(blockscale_torch MODULE ${sources})
target_compile_definitions(blockscale_torch PRIVATE TORCH_TARGET_VERSION=0x020A000000000000)
target_include_directories(blockscale_torch SYSTEM PRIVATE "${torch_root}/include")
target_link_libraries(blockscale_torch PRIVATE blockscale blockscale_settings ${CMAKE_DL_LIBS}
                                               "${torch_root}/lib/libtorch_cpu.so")
# Our static CUDA runtime must not meet PyTorch's.
target_link_options(blockscale_torch PRIVATE LINKER:--exclude-libs,ALL)
# PyTorch is loaded first, so no search path is needed to find it.
set_target_properties(blockscale_torch PROPERTIES CXX_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
install(TARGETS blockscale_torch LIBRARY DESTINATION blockscale COMPONENT python)
