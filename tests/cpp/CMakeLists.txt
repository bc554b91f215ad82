find_package(GTest CONFIG)
if(NOT TARGET GTest::gmock)
  message(STATUS "moefuse: GoogleTest and GoogleMock were not found, skipping the C++ tests")
  return()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(moefuse_tests ${test_sources})
target_link_libraries(moefuse_tests PRIVATE moefuse GTest::gmock GTest::gtest_main)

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

# The linker may keep any copy of an inline function, so one compiled for AVX-512 could end up
# running on a processor without it.
add_test(NAME instruction_sets_share_no_functions COMMAND sh -c
  "'${CMAKE_NM}' -A -C '$<TARGET_FILE:moefuse>' | grep ':avx' > avx.txt && ! grep ' [TW] ' avx.txt")

# The same binary on emulated processors without AVX-512, and without AVX.
find_program(MOEFUSE_QEMU qemu-x86_64)
if(MOEFUSE_QEMU AND NOT MOEFUSE_SANITIZE)
  foreach(cpu Haswell Nehalem)
    add_test(NAME runs_on_${cpu} COMMAND "${MOEFUSE_QEMU}" -cpu ${cpu}
      "$<TARGET_FILE:moefuse_tests>" --gtest_filter=Layer.*)
  endforeach()
endif()
