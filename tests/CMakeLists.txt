find_package(GTest CONFIG REQUIRED)

function(unstick_add_test name)
  cmake_parse_arguments(test "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock_main)
  if(NOT UNSTICK_SANITIZE)
    target_compile_options(${name} PRIVATE -O1)  # They compile longer than they run.
  endif()
  set_target_properties(${name} PROPERTIES
      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# The kernels' tests run twice: on the code that ships, and under sanitizers.
set(builds kernels)
if(UNSTICK_SANITIZE)
  target_compile_options(unstick_kernels PRIVATE -O1)
else()
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  unstick_add_kernels(unstick_kernels_sanitized)
  target_compile_options(unstick_kernels_sanitized PUBLIC ${sanitizers} -O1 -g1)
  target_link_options(unstick_kernels_sanitized PUBLIC ${sanitizers})
  list(APPEND builds kernels_sanitized)
endif()
foreach(kernels ${builds})
  unstick_add_test(${kernels}_test
      SOURCES kernels/backends.cc kernels/delta_test.cc kernels/digest_test.cc
              kernels/fp8_test.cc
              kernels/known_answers_test.cc kernels/pass_properties_test.cc
              kernels/region_test.cc kernels/statistics_test.cc
      LIBRARIES unstick_${kernels} nlohmann_json::nlohmann_json)
  target_compile_definitions(${kernels}_test PRIVATE
      UNSTICK_TEST_DATA="tests/data")
  set_tests_properties(${kernels}_test PROPERTIES
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

add_subdirectory(gpu_double)

unstick_add_test(model_test
    SOURCES model/limits_test.cc model/shard_plan_test.cc model/routes_test.cc
            model/saved_model_test.cc model/schedule_test.cc model/tiling_test.cc
    LIBRARIES unstick_model)
unstick_add_test(gpu_test SOURCES gpu/copies_test.cc LIBRARIES unstick_gpu)
unstick_add_test(checkpoint_test
    SOURCES checkpoint/safetensors_test.cc LIBRARIES unstick_checkpoint)
unstick_add_test(bridge_test
    SOURCES bridge/assembly_test.cc bridge/delta_choice_test.cc
            bridge/engines_test.cc bridge/gate_test.cc bridge/generations_test.cc
            bridge/last_words_test.cc bridge/round_watch_test.cc
            bridge/load_checks_test.cc bridge/mutex_test.cc bridge/run_test.cc
            bridge/states_test.cc
            bridge/traffic_test.cc bridge/weight_store_test.cc
    LIBRARIES unstick_bridge)
unstick_add_test(fuzz_seeds_test
    SOURCES fuzz/delta.cc fuzz/descriptors.cc fuzz/libfuzzer.cc fuzz/manifest.cc
            fuzz/safetensors.cc fuzz/seeds_test.cc fuzz/store.cc
    LIBRARIES unstick_bridge unstick_checkpoint unstick_stock)
unstick_add_test(cpp_client_test
    SOURCES cpp_client/client_test.cc cpp_client/gpu_client_test.cc
            cpp_client/mismatch_test.cc
    LIBRARIES unstick::client)
target_compile_definitions(cpp_client_test PRIVATE
    UNSTICK_EXECUTABLE="bin/unstick")
set_tests_properties(cpp_client_test PROPERTIES
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(cpp_client_test unstick)
if(TARGET gpu_double)
  add_dependencies(cpp_client_test gpu_double)
  target_compile_definitions(cpp_client_test PRIVATE
      UNSTICK_GPU_DOUBLE="tests/gpu_double/libgpu_double.so")
endif()
add_subdirectory(conformance)
add_subdirectory(stock)
add_subdirectory(faults)
