# A function, so that the tests can build the same code with sanitizers.
function(unstick_add_kernels target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources
      core/digest.cc core/dtype.cc core/pass.cc core/reference.cc
      core/region.cc core/rounding.cc core/self_check.cc
      cpu/parallel.cc cpu/pass.cc cpu/simd.cc cpu/view.cc
      delta/block.cc delta/delta.cc delta/flips.cc)
  list(TRANSFORM sources PREPEND ${here}/)
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(${target} PUBLIC hwy::hwy Threads::Threads
                        PRIVATE PkgConfig::xxhash)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
endfunction()

unstick_add_kernels(unstick_kernels)
target_compile_options(unstick_kernels PRIVATE -O3)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # These two passes undo the interleaving of Philox chains, which costs a
  # fifth of the speed.
  set_source_files_properties(cpu/simd.cc delta/flips.cc PROPERTIES
      COMPILE_OPTIONS "-fno-tree-ter;-fno-tree-reassoc")
endif()

# A fat binary in a C array: nothing links against CUDA, so one executable runs
# with or without a driver.
if(CUDAToolkit_FOUND)
  foreach(number ${UNSTICK_CUDA_ARCHITECTURES})
    list(APPEND targets -gencode=arch=compute_${number},code=sm_${number})
  endforeach()
  # Later GPUs compile the PTX when they load it.
  list(APPEND targets -gencode=arch=compute_90,code=compute_90)
  # Beside nvcc, which in a conda environment is not CUDAToolkit_BIN_DIR.
  cmake_path(REPLACE_FILENAME CUDAToolkit_NVCC_EXECUTABLE bin2c OUTPUT_VARIABLE bin2c)
  add_custom_command(
      OUTPUT image.c
      COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -I ${PROJECT_SOURCE_DIR}
              ${targets} -fatbin --no-compress
              -MD -MF image.d -MT image.c
              -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
              $<$<BOOL:${UNSTICK_WERROR}>:--Werror=all-warnings>
              ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu -o image.fatbin
      COMMAND ${bin2c} --const --type longlong --name unstick_kernel_image image.fatbin > image.c
      DEPENDS cuda/kernels.cu DEPFILE image.d COMMAND_EXPAND_LISTS)
  add_library(unstick_kernels_cuda STATIC ${CMAKE_CURRENT_BINARY_DIR}/image.c)
endif()
