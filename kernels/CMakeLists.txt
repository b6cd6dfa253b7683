# A function, so that the tests can build the same code with sanitizers.
function(unstick_add_kernels target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources
      core/digest.cc core/dtype.cc core/pass.cc core/reference.cc
      core/region.cc core/rounding.cc
      cpu/parallel.cc cpu/pass.cc cpu/simd.cc cpu/view.cc)
  list(TRANSFORM sources PREPEND ${here}/)
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PUBLIC hwy::hwy Threads::Threads
                        PRIVATE PkgConfig::xxhash)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
endfunction()

unstick_add_kernels(unstick_kernels)
target_compile_options(unstick_kernels PRIVATE -O3)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # These two passes undo the interleaving of Philox chains, which costs a
  # fifth of the speed.
  set_source_files_properties(cpu/simd.cc PROPERTIES
      COMPILE_OPTIONS "-fno-tree-ter;-fno-tree-reassoc")
endif()

add_library(unstick_kernels_c SHARED c_api/unstick_kernels.cc)
target_link_libraries(unstick_kernels_c PRIVATE unstick_kernels)
set_target_properties(unstick_kernels_c PROPERTIES
    CXX_VISIBILITY_PRESET hidden)

if(CMAKE_CUDA_COMPILER)
  add_library(unstick_kernels_cuda STATIC cuda/pass.cu)
  target_include_directories(unstick_kernels_cuda PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_options(unstick_kernels_cuda PRIVATE
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
      $<$<BOOL:${UNSTICK_WERROR}>:--Werror=all-warnings>)
endif()
