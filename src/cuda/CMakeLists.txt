# Hopper gets machine code of its own. Every other GPU gets sm_80 code, or compiles its PTX.
set(hopper_code -gencode=arch=compute_90a,code=sm_90a)
set(portable_code "-gencode=arch=compute_80,code=[sm_80,compute_80]")

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE shared_kernels CONFIGURE_DEPENDS *.cu)
# A file that ends in _sm90.cu is for Hopper alone.
set(hopper_kernels ${shared_kernels})
list(FILTER hopper_kernels INCLUDE REGEX "_sm90\\.cu$")
list(FILTER shared_kernels EXCLUDE REGEX "_sm90\\.cu$")

# The wgmma kernel is compiled once for each policy, so that builds run in parallel.
file(READ weights/codecs/policy.h policy_table)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS weights/codecs/policy.h)
string(REGEX MATCHALL "X\\([A-Z][A-Za-z0-9]*\\)" policies "${policy_table}")
foreach(entry IN LISTS policies)
  string(REGEX REPLACE "X\\((.*)\\)" "\\1" policy "${entry}")
  set(source "${CMAKE_CURRENT_BINARY_DIR}/wgmma_${policy}.cu")
  file(CONFIGURE OUTPUT "${source}" CONTENT [[
#define MOEFUSE_MULTIPLY_TO_SHIFT
#include "cuda/gemm/wgmma/kernel.cuh"
namespace moefuse::cuda::wgmma {
template KernelPointer kernel_of<@policy@>(bool);
}
]] @ONLY)
  list(APPEND hopper_kernels "${source}")
endforeach()

# CMake knows this flag of nvcc's only from 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
add_library(moefuse_cuda OBJECT ${host_sources} ${shared_kernels} ${hopper_kernels})
set_target_properties(moefuse_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_compile_options(moefuse_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-v;${hopper_code}>")

option(MOEFUSE_HOPPER_ONLY "Leave out the code for other GPUs, to build faster" OFF)
if(NOT MOEFUSE_HOPPER_ONLY)
  set_source_files_properties(${shared_kernels} PROPERTIES COMPILE_OPTIONS "${portable_code}")
endif()
