cmake_minimum_required(VERSION 3.25)
project(moefuse VERSION 0.2.0 LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_program(MOEFUSE_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(MOEFUSE_NVCC OR CMAKE_CUDA_COMPILER)
  set(nvcc_found ON)
else()
  set(nvcc_found OFF)
endif()
option(MOEFUSE_CUDA "Build the GPU back ends" ${nvcc_found})
option(MOEFUSE_PYTHON "Build the Python binding" OFF)
option(MOEFUSE_TESTS "Build the C++ tests" OFF)
option(MOEFUSE_SANITIZE "Build host code with AddressSanitizer and UBSan" OFF)
option(MOEFUSE_NATIVE "Build only for the GPUs in this machine" OFF)
option(MOEFUSE_HOPPER_ONLY "The same as MOEFUSE_GPUS=90" OFF)
set(MOEFUSE_GPUS "80;89;90;89-ptx" CACHE STRING
  "Compute capabilities to build machine code for, and with -ptx, PTX for that one and all later")

# These hide the cached settings, which therefore hold again once the option is off.
if(MOEFUSE_HOPPER_ONLY)
  set(MOEFUSE_GPUS 90)
elseif(MOEFUSE_NATIVE)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "(1[0-9]|[89])\\.[0-9]" MOEFUSE_GPUS "${capabilities}")
  string(REPLACE "." "" MOEFUSE_GPUS "${MOEFUSE_GPUS}")
  list(REMOVE_DUPLICATES MOEFUSE_GPUS)
  if(NOT MOEFUSE_GPUS)
    set(MOEFUSE_CUDA OFF)
  endif()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The quantisers are specified one rounding at a time, so the compiler may not fuse operations.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
# A switch names every value of its enum, so the compiler finds each place that a new one concerns.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror=switch;-Werror=switch-enum>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch;-Xcompiler=-Werror=switch-enum>")
if(MOEFUSE_SANITIZE)
  # With more optimisation or debugging data, each CPU kernel takes many minutes to compile.
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-O1;-g1;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

# nlohmann-json comes from the system, or from the Python package of that name.
if(MOEFUSE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
    OUTPUT_VARIABLE python_path)
endif()
find_path(MOEFUSE_JSON_INCLUDE nlohmann/json.hpp
  PATHS ${python_path} PATH_SUFFIXES nlohmann_json/include REQUIRED)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/src/(binding|cuda)/")
string(COMPARE EQUAL "${CMAKE_SYSTEM_PROCESSOR}" x86_64 is_x86)
if(NOT is_x86)
  list(FILTER host_sources EXCLUDE REGEX "/src/cpu/isa/a[mv]x")
endif()
add_library(moefuse STATIC ${host_sources})
add_library(moefuse::moefuse ALIAS moefuse)
target_compile_features(moefuse PUBLIC cxx_std_20)
target_include_directories(moefuse PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_include_directories(moefuse SYSTEM PRIVATE "${MOEFUSE_JSON_INCLUDE}")
target_compile_definitions(moefuse PRIVATE MOEFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(moefuse PRIVATE OpenMP::OpenMP_CXX)

# Only these files may use their instruction sets; src/cpu/instruction_sets.cpp chooses one at run time.
set(avx2 -mavx2 -mfma -mf16c)
set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vbmi)
set(amx ${avx512_bf16} -mamx-tile -mamx-bf16)
foreach(isa avx2 avx512 avx512_bf16 amx)
  set_source_files_properties(src/cpu/isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}}")
endforeach()

if(MOEFUSE_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${MOEFUSE_NVCC}")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # src/cuda names the architectures of each file.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_subdirectory(src/cuda)
  target_include_directories(moefuse_cuda PRIVATE include src)
  target_compile_definitions(moefuse_cuda PRIVATE MOEFUSE_WITH_CUDA)
  target_link_libraries(moefuse_cuda PRIVATE CUDA::cudart_static)
  target_sources(moefuse PRIVATE $<TARGET_OBJECTS:moefuse_cuda>)
  target_compile_definitions(moefuse PUBLIC $<BUILD_INTERFACE:MOEFUSE_WITH_CUDA>)
  target_link_libraries(moefuse PRIVATE CUDA::cudart_static)
elseif(NOT MOEFUSE_GPUS)
  message(STATUS "moefuse: there is no GPU of compute capability 8.0 or later, building for the CPU only")
elseif(nvcc_found)
  message(STATUS "moefuse: MOEFUSE_CUDA is off, building for the CPU only")
else()
  message(STATUS "moefuse: nvcc was not found, building for the CPU only")
endif()

if(MOEFUSE_PYTHON)
  add_subdirectory(src/binding)
endif()

if(MOEFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

if(NOT SKBUILD)
  set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/moefuse")
  configure_package_config_file(cmake/moefuse-config.cmake.in moefuse-config.cmake
    INSTALL_DESTINATION "${package_dir}")
  write_basic_package_version_file(moefuse-config-version.cmake COMPATIBILITY SameMajorVersion)
  install(TARGETS moefuse EXPORT moefuse-targets)
  install(DIRECTORY include/moefuse TYPE INCLUDE)
  install(EXPORT moefuse-targets NAMESPACE moefuse:: DESTINATION "${package_dir}")
  install(FILES "${PROJECT_BINARY_DIR}/moefuse-config.cmake"
    "${PROJECT_BINARY_DIR}/moefuse-config-version.cmake" DESTINATION "${package_dir}")
endif()
