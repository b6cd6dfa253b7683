cmake_minimum_required(VERSION 3.25)

file(STRINGS common/base/release.h release REGEX "kRelease")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" release "${release}")
project(unstick VERSION ${release} LANGUAGES C CXX)

option(UNSTICK_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(UNSTICK_WERROR "Treat warnings as errors" OFF)

include(tools/cmake/toolchain.cmake)
include(tools/cmake/dependencies.cmake)

add_subdirectory(kernels)
add_subdirectory(common/base)
add_subdirectory(common/gpu)
add_subdirectory(common/model)
add_subdirectory(proto)
add_subdirectory(common/figures)
add_subdirectory(common/checkpoint)
add_subdirectory(bridge)
add_subdirectory(clients)
add_subdirectory(main)

if(PROJECT_IS_TOP_LEVEL)
  include(tools/cmake/install.cmake)
endif()

if(UNSTICK_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()

include(tools/cmake/unity.cmake)
