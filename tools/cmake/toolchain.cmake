# Compilers, flags and output folders.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE)
  # With a base directory, every checkout shares one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

set(warnings -Wall -Wextra)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees overlaps in ordinary std::string code.
  list(APPEND warnings -Wno-restrict)
endif()
if(UNSTICK_WERROR)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

set(UNSTICK_SANITIZE "" CACHE STRING "Sanitizers for all the code, as -fsanitize takes them")
if(UNSTICK_SANITIZE)
  # With assertions. Instrumented code is slow to optimise, so little of it is.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=${UNSTICK_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${UNSTICK_SANITIZE})
endif()

# For code that no weight passes through, and that compiles longer than it ever runs.
if(NOT UNSTICK_SANITIZE)
  set(UNSTICK_COLD_CODE $<$<CONFIG:Release>:-Og>)
endif()

option(UNSTICK_CUDA "Build the CUDA back end if there is a toolkit" ON)
if(UNSTICK_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(CUDAToolkit_FOUND)
  set(UNSTICK_CUDA_ARCHITECTURES 80 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND UNSTICK_CUDA_ARCHITECTURES 100)
  endif()
else()
  message(NOTICE "No CUDA toolkit (12 or later): building the CPU back end only")
endif()
