# A project of its own, since libFuzzer needs clang and few of the sources.
# tools/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.25)
project(unstick_fuzz LANGUAGES C CXX)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

set(UNSTICK_CUDA OFF CACHE BOOL "")
set(UNSTICK_SANITIZE address,undefined CACHE STRING "")
include(${root}/tools/cmake/toolchain.cmake)
include(${root}/tools/cmake/dependencies.cmake)

add_compile_options(-fsanitize=fuzzer-no-link -Wno-deprecated-declarations)
include_directories(${root} ${root}/common)
include_directories(SYSTEM ${PROJECT_BINARY_DIR})
link_libraries(absl::statusor absl::strings absl::flat_hash_map absl::flat_hash_set
    fmt::fmt hwy::hwy PkgConfig::xxhash Threads::Threads)

# A static library of the sources that match these patterns.
function(add_sources name)
  list(TRANSFORM ARGN PREPEND ${root}/)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${name} STATIC ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

add_sources(base_code common/base/file.cc common/base/text.cc common/base/unix_socket.cc)
add_sources(model_code common/model/*.cc
    kernels/core/digest.cc kernels/core/dtype.cc kernels/core/rounding.cc)
add_sources(region_code kernels/core/region.cc)
add_sources(safetensors_code common/checkpoint/folder.cc common/checkpoint/model_config.cc
    common/checkpoint/reader.cc common/checkpoint/safetensors.cc)
add_sources(manifest_code proto/convert.cc proto/convert_cluster.cc)
add_sources(store_code bridge/engines/stock/store_*.cc)
add_sources(descriptors_code bridge/sidecar/buffer_server.cc bridge/sidecar/master_file.cc)
add_sources(delta_code kernels/delta/*.cc kernels/cpu/parallel.cc)
# Highway compiles a file by including it again.
set_target_properties(delta_code PROPERTIES UNITY_BUILD OFF)

foreach(name model engines weights control cluster)
  list(APPEND protos ${root}/proto/unstick/v1/${name}.proto)
  list(APPEND messages ${PROJECT_BINARY_DIR}/unstick/v1/${name}.pb.cc)
endforeach()
add_custom_command(OUTPUT ${messages} DEPENDS ${protos}
    COMMAND protobuf::protoc -I ${root}/proto --cpp_out ${PROJECT_BINARY_DIR} ${protos})
add_library(messages STATIC ${messages})
target_compile_options(messages PRIVATE -fno-sanitize=undefined -O0)
target_link_libraries(messages PUBLIC protobuf::libprotobuf)

target_link_libraries(model_code PUBLIC region_code)
target_link_libraries(safetensors_code PUBLIC model_code nlohmann_json::nlohmann_json)
target_link_libraries(manifest_code PUBLIC model_code messages)

add_library(entry OBJECT libfuzzer.cc)
foreach(name delta descriptors manifest safetensors store)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE entry ${name}_code base_code)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
