# The GPU backend, as two object libraries: the tuned Hopper kernels, and all the rest.
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
include(cmake/Wgmma.cmake)
blockscale_generate_wgmma(wgmma_shape)
blockscale_generate_wgmma(wgmma_transposed_shape)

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

# A kernel in a family's sm90/ folder is compiled for Hopper alone.
file(GLOB hopper_sources CONFIGURE_DEPENDS src/cuda/*/sm90/*.cu)
file(GLOB_RECURSE other_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/*.cpp)
list(REMOVE_ITEM other_sources ${hopper_sources})

add_library(blockscale_sm90 OBJECT ${hopper_sources})
blockscale_cuda_target(blockscale_sm90 -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(blockscale_sm90 PRIVATE "${PROJECT_BINARY_DIR}/generated")
if(BLOCKSCALE_WERROR)
  set_property(
    TARGET blockscale_sm90 PROPERTY CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -P
    "${PROJECT_SOURCE_DIR}/cmake/check_ptxas.cmake" -- ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()

# The PTX for later GPUs is Hopper's, because kernels there have to wait for the prior launch.
set(BLOCKSCALE_EVERY_GPU -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
                         -gencode=arch=compute_90,code=compute_90)
if(BLOCKSCALE_PTX_ONLY)
  set(BLOCKSCALE_EVERY_GPU -gencode=arch=compute_80,code=compute_80)
endif()
add_library(blockscale_cuda OBJECT ${other_sources})
blockscale_cuda_target(blockscale_cuda ${BLOCKSCALE_EVERY_GPU})
target_compile_definitions(blockscale_cuda PRIVATE $<$<BOOL:${BLOCKSCALE_PTX_ONLY}>:BS_PTX_ONLY>)

target_sources(blockscale PRIVATE $<TARGET_OBJECTS:blockscale_sm90> $<TARGET_OBJECTS:blockscale_cuda>)
target_link_libraries(blockscale PRIVATE CUDA::cudart_static)

if(BLOCKSCALE_TOOLS)
  add_executable(tune_linear tools/tune_linear.cu)
  blockscale_cuda_target(tune_linear -gencode=arch=compute_90,code=sm_90)
  target_link_libraries(tune_linear PRIVATE blockscale)
  add_executable(time_handover tools/time_handover.cu)
  blockscale_cuda_target(time_handover -gencode=arch=compute_90,code=sm_90)
endif()
