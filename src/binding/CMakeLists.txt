# The binding uses no Python or torch headers, so one binary serves every version of both.
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(moefuse_binding MODULE ${binding_sources})
target_link_libraries(moefuse_binding PRIVATE moefuse tvm_ffi::header tvm_ffi::shared)
# Hides the static CUDA runtime from torch's own.
target_link_options(moefuse_binding PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
# Python has loaded libtvm_ffi by the time it loads this library.
set_target_properties(moefuse_binding PROPERTIES SKIP_BUILD_RPATH ON)

if(SKBUILD)
  install(TARGETS moefuse_binding DESTINATION moefuse)
  install(FILES ../../python/moefuse.pth ../../python/_moefuse_guard.py DESTINATION .)
else()
  set(MOEFUSE_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/python/moefuse" CACHE PATH "Where the binding goes")
  set_target_properties(moefuse_binding PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${MOEFUSE_PACKAGE_DIR}")
endif()
