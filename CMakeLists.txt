cmake_minimum_required(VERSION 3.25)
file(STRINGS python/blockscale/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" version "${version}")
project(blockscale VERSION ${version} LANGUAGES CXX)

include(CheckLanguage)
set(BLOCKSCALE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if there is an nvcc")
option(BLOCKSCALE_TORCH "Build the PyTorch operators" OFF)
option(BLOCKSCALE_TESTS "Build the C++ tests" OFF)
option(BLOCKSCALE_TOOLS "Build the tuning tools" OFF)
option(BLOCKSCALE_WERROR "Treat warnings as errors" OFF)
option(BLOCKSCALE_PTX_ONLY "Run only compute_80 PTX, to test the code of older GPUs on a newer one" OFF)
option(BLOCKSCALE_SANITIZE "Build with ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(BLOCKSCALE_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

# For all of our own code. Without contraction, the CPU and the GPU round alike.
add_library(blockscale_settings INTERFACE)
target_include_directories(blockscale_settings INTERFACE include src)
set(cxx_flags -Wall -Wextra -ffp-contract=off -fno-trapping-math)
if(BLOCKSCALE_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
target_compile_options(blockscale_settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(
  blockscale STATIC
  src/cpu/dequantize.cpp
  src/cpu/indexer.cpp
  src/cpu/isa/portable.cpp
  src/cpu/kernels.cpp
  src/cpu/linear.cpp
  src/cpu/moe.cpp
  src/cpu/pack.cpp
  src/cpu/prenorm.cpp
  src/cpu/quantize.cpp
  src/cpu/route.cpp
  src/cpu/swizzle.cpp
  src/cpu/tables.cpp
  src/ops/checks.cpp
  src/ops/dequantize.cpp
  src/ops/indexer.cpp
  src/ops/indexer_cache.cpp
  src/ops/linear.cpp
  src/ops/moe.cpp
  src/ops/options.cpp
  src/ops/pack.cpp
  src/ops/prenorm.cpp
  src/ops/quantize.cpp
  src/ops/route.cpp
  src/ops/swizzle.cpp
  src/plan/cost_model.cpp
  src/plan/linear_plan.cpp)
add_library(blockscale::blockscale ALIAS blockscale)
target_include_directories(blockscale PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(blockscale INTERFACE cxx_std_20)
target_link_libraries(blockscale PRIVATE $<BUILD_INTERFACE:blockscale_settings> OpenMP::OpenMP_CXX)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  function(blockscale_add_isa source)
    target_sources(blockscale PRIVATE ${source})
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endfunction()
  blockscale_add_isa(src/cpu/isa/avx2.cpp -mavx2 -mfma -mf16c)
  blockscale_add_isa(src/cpu/isa/avx512.cpp -mavx512bw -mavx512vl -mfma)
  blockscale_add_isa(src/cpu/isa/amx.cpp -mavx512bw -mavx512vl -mamx-tile -mamx-bf16)
endif()

if(BLOCKSCALE_CUDA STREQUAL "AUTO")
  check_language(CUDA)
  set(BLOCKSCALE_CUDA "${CMAKE_CUDA_COMPILER}")
endif()
if(BLOCKSCALE_CUDA)
  include(cmake/Cuda.cmake)
else()
  message(STATUS "blockscale: building for the CPU only")
  target_sources(blockscale PRIVATE src/cuda/unavailable.cpp)
endif()

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()
if(BLOCKSCALE_TOOLS)
  add_executable(linear_example examples/cpp/linear.cpp)
  target_link_libraries(linear_example PRIVATE blockscale blockscale_settings)
  add_executable(fit_cost_model tools/fit_cost_model.cpp)
  target_link_libraries(fit_cost_model PRIVATE blockscale blockscale_settings)
  add_executable(find_tile_calls tools/find_tile_calls.cpp)
  target_link_libraries(find_tile_calls PRIVATE blockscale blockscale_settings)
endif()
if(BLOCKSCALE_TORCH)
  add_subdirectory(bindings)
endif()
if(BLOCKSCALE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
