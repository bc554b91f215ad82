if(MOEFUSE_GTEST_SOURCE)  # For a cross build, which cannot use the system's libraries.
  add_subdirectory("${MOEFUSE_GTEST_SOURCE}" googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -w -O1)
  target_compile_options(gmock PRIVATE -w -O1)
else()
  find_package(GTest CONFIG)
endif()
if(NOT TARGET GTest::gmock)
  message(STATUS "moefuse: GoogleTest and GoogleMock were not found, skipping the C++ tests")
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(moefuse_tests ${test_sources})
target_link_libraries(moefuse_tests PRIVATE moefuse GTest::gmock GTest::gtest_main)
# GCC for Arm optimises -fma(a, b, -c) to c - a * b, whose zero has the other sign. That would fail
# the test of divide_by_reciprocal(), which only the GPU's code calls.
if(NOT is_x86)
  set_source_files_properties(scalars_test.cpp PROPERTIES COMPILE_OPTIONS -Og)
endif()

# AMX's kernel again, with a model of the instructions in place of the compiler's header.
add_library(modelled_amx OBJECT "${PROJECT_SOURCE_DIR}/src/cpu/isa/amx.cpp")
target_include_directories(modelled_amx PRIVATE amx_model)
target_compile_definitions(modelled_amx PRIVATE kAmxKernel=kModelledAmxKernel)
target_compile_options(modelled_amx PRIVATE -O0 -Wno-psabi)
set_target_properties(modelled_amx PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(modelled_amx PRIVATE moefuse)
target_link_libraries(moefuse_tests PRIVATE modelled_amx)

# Tests of the GPU back ends' host code. They need the toolkit and no GPU.
if(MOEFUSE_CUDA)
  file(GLOB cuda_test_sources CONFIGURE_DEPENDS cuda/*.cpp)
  if(NOT 90 IN_LIST MOEFUSE_GPUS)
    list(FILTER cuda_test_sources EXCLUDE REGEX planner_test)
  endif()
  target_sources(moefuse_tests PRIVATE ${cuda_test_sources})
  target_link_libraries(moefuse_tests PRIVATE CUDA::cudart_static)
endif()

add_test(NAME moefuse_tests COMMAND moefuse_tests)

if(NOT is_x86)
  return()
endif()

# The linker may keep any copy of an inline function, so one compiled for AVX-512 could end up
# running on a processor without it.
add_test(NAME instruction_sets_share_no_functions COMMAND sh -c
  "'${CMAKE_NM}' -A -C '$<TARGET_FILE:moefuse>' | grep ':a[vm]x' > avx.txt && ! grep ' [TW] ' avx.txt")

# The same binary on emulated processors without AVX-512, and without AVX.
find_program(MOEFUSE_QEMU qemu-x86_64)
if(MOEFUSE_QEMU AND NOT MOEFUSE_SANITIZE)
  foreach(cpu Haswell Nehalem)
    add_test(NAME runs_on_${cpu} COMMAND "${MOEFUSE_QEMU}" -cpu ${cpu}
      "$<TARGET_FILE:moefuse_tests>" --gtest_filter=Layer.*)
  endforeach()
endif()
