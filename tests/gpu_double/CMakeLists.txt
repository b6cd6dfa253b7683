# The double is compiled against NVIDIA's own headers, which check its calls.
find_path(NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(CUDAToolkit_FOUND AND NCCL_INCLUDE)
  add_library(gpu_double SHARED devices.cc kernels.cc memory.cc nccl.cc
      nccl_unused.cc streams.cc usage.cc)
  target_include_directories(gpu_double SYSTEM PRIVATE
      ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE})
  target_link_libraries(gpu_double PRIVATE unstick_kernels unstick_base)
  target_compile_options(gpu_double PRIVATE -O3)
  target_link_options(gpu_double PRIVATE LINKER:-Bsymbolic)
endif()
# Its stand-ins must not meet nccl.h's declarations.
set_source_files_properties(nccl_unused.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
