add_library(unstick_gpu STATIC
    copies.cc cost.cc nccl.cc nccl_log.cc patch.cc readiness.cc tensors.cc)
target_link_libraries(unstick_gpu PUBLIC unstick_base unstick_kernels)

if(CUDAToolkit_FOUND)
  target_sources(unstick_gpu PRIVATE
      cuda/cuda_gpu.cc cuda/driver.cc cuda/launcher.cc cuda/memory.cc)
  target_include_directories(unstick_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(unstick_gpu PRIVATE unstick_kernels_cuda)
else()
  target_sources(unstick_gpu PRIVATE no_cuda.cc)
endif()
