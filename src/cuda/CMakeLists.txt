# There are three kinds of code: Hopper's, one with FP8 instructions, and one without.
set(hopper_code -gencode=arch=compute_90a,code=sm_90a)
set(all_code)
foreach(gpu IN LISTS MOEFUSE_GPUS)
  if(gpu STREQUAL 90)
    list(APPEND all_code ${hopper_code})
  elseif(gpu MATCHES "^(80|89)-ptx$")
    list(APPEND all_code -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  elseif(gpu MATCHES "^8[0-8]$")
    list(APPEND all_code -gencode=arch=compute_80,code=sm_${gpu})
  elseif(gpu MATCHES "^(89|1[0-9][0-9])$")
    list(APPEND all_code -gencode=arch=compute_89,code=sm_${gpu})
  else()
    message(FATAL_ERROR "MOEFUSE_GPUS holds ${gpu}; each must be 80 or more, 80-ptx or 89-ptx")
  endif()
endforeach()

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

if(NOT 90 IN_LIST MOEFUSE_GPUS)
  set(hopper_kernels)
  list(FILTER host_sources EXCLUDE REGEX "/gemm/(wgmma|gemv)/")
endif()

# CMake knows this flag of nvcc's only from 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
add_library(moefuse_cuda OBJECT ${host_sources} ${shared_kernels} ${hopper_kernels})
set_target_properties(moefuse_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden)
target_compile_options(moefuse_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-v>")
set_source_files_properties(${shared_kernels} PROPERTIES COMPILE_OPTIONS "${all_code}")
if(hopper_kernels)
  set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS "${hopper_code}")
  set_source_files_properties(${host_sources} PROPERTIES COMPILE_DEFINITIONS MOEFUSE_WITH_HOPPER)
endif()
