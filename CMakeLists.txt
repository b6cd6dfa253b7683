cmake_minimum_required(VERSION 3.25)

file(STRINGS base/release.h release REGEX "kRelease")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" release "${release}")
project(unstick VERSION ${release} LANGUAGES C CXX)

option(UNSTICK_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(UNSTICK_WERROR "Treat warnings as errors" OFF)

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

add_subdirectory(kernels)
add_subdirectory(base)
add_subdirectory(gpu)
add_subdirectory(model)
add_subdirectory(proto)
add_subdirectory(figures)
add_subdirectory(checkpoint)
add_subdirectory(bridge)
add_subdirectory(clients)
add_subdirectory(main)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(UNSTICK_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()

include(cmake/unity.cmake)
