# The GPU backend, as two object libraries: the tuned Hopper kernels, and all the rest.
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
include(cmake/Wgmma.cmake)
blockscale_generate_wgmma("${PROJECT_BINARY_DIR}/generated/wgmma_shapes.cuh")

# CMake 3.25 knows neither CUDA_STANDARD 20 nor the architecture 90a, so flags say both.
function(blockscale_cuda_target target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
  target_link_libraries(${target} PRIVATE blockscale_settings CUDA::cudart_static)
  set(flags -std=c++20 --expt-relaxed-constexpr --fmad=false -Xcompiler=-Wall,-Wextra ${ARGN})
  if(BLOCKSCALE_WERROR)
    list(APPEND flags --Werror=all-warnings -Xcompiler=-Werror)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endfunction()

add_library(
  blockscale_sm90 OBJECT
  src/cuda/sm90/experts_mxfp4_bf16.cu
  src/cuda/sm90/experts_mxfp4_fp8.cu
  src/cuda/sm90/experts_mxfp4_fp8_blocks.cu
  src/cuda/sm90/experts_nvfp4_bf16.cu
  src/cuda/sm90/gemm_fp8_fp8.cu
  src/cuda/sm90/gemm_mxfp4_bf16.cu
  src/cuda/sm90/gemm_mxfp4_fp8.cu
  src/cuda/sm90/gemm_nvfp4_bf16.cu
  src/cuda/sm90/logits.cu)
blockscale_cuda_target(blockscale_sm90 -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(blockscale_sm90 PRIVATE "${PROJECT_BINARY_DIR}/generated")
if(BLOCKSCALE_WERROR)
  set_target_properties(
    blockscale_sm90 PROPERTIES CUDA_COMPILER_LAUNCHER
    "${CMAKE_COMMAND};-P;${PROJECT_SOURCE_DIR}/cmake/check_ptxas.cmake;--")
endif()

# The PTX for later GPUs is Hopper's, because kernels there have to wait for the prior launch.
set(BLOCKSCALE_EVERY_GPU -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
                         -gencode=arch=compute_90,code=compute_90)
if(BLOCKSCALE_PTX_ONLY)
  set(BLOCKSCALE_EVERY_GPU -gencode=arch=compute_80,code=compute_80)
endif()
add_library(
  blockscale_cuda OBJECT
  src/cuda/common/combine.cu
  src/cuda/common/dequantize.cu
  src/cuda/common/gather_rows.cu
  src/cuda/common/key_cache.cu
  src/cuda/common/pack.cu
  src/cuda/common/quantize_fp4.cu
  src/cuda/common/quantize_fp8.cu
  src/cuda/common/route.cu
  src/cuda/common/rows.cu
  src/cuda/common/stage_hidden.cu
  src/cuda/common/swizzle.cu
  src/cuda/common/top_k.cu
  src/cuda/common/zero_rows.cu
  src/cuda/indexer.cpp
  src/cuda/linear.cpp
  src/cuda/moe.cpp
  src/cuda/runtime/device.cpp
  src/cuda/runtime/launch.cpp
  src/cuda/runtime/tensor_map.cpp
  src/cuda/sm80/linear.cu
  src/cuda/sm80/logits.cu
  src/cuda/sm80/packed.cu
  src/cuda/sm80/prenorm.cu
  src/cuda/sm90/experts.cpp
  src/cuda/sm90/linear.cpp)
blockscale_cuda_target(blockscale_cuda ${BLOCKSCALE_EVERY_GPU})
target_compile_definitions(blockscale_cuda PRIVATE $<$<BOOL:${BLOCKSCALE_PTX_ONLY}>:BS_PTX_ONLY>)

target_sources(blockscale PRIVATE $<TARGET_OBJECTS:blockscale_sm90> $<TARGET_OBJECTS:blockscale_cuda>)
target_link_libraries(blockscale PRIVATE CUDA::cudart_static)

if(BLOCKSCALE_TOOLS)
  add_executable(tune_linear tools/tune_linear.cu)
  blockscale_cuda_target(tune_linear -gencode=arch=compute_90,code=sm_90)
  target_link_libraries(tune_linear PRIVATE blockscale)
endif()
