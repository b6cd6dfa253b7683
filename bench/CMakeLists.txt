set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(unstick_bench_shapes STATIC shapes.cc)
target_link_libraries(unstick_bench_shapes PUBLIC unstick_model)

add_executable(commit_scale commit_scale.cc coordinator_process.cc)
target_link_libraries(commit_scale PRIVATE
    unstick_bench_shapes unstick_figures unstick_grpc absl::flags_parse
    absl::synchronization)
target_compile_definitions(commit_scale PRIVATE
    UNSTICK_EXECUTABLE="$<TARGET_FILE:unstick>")

add_executable(plan_table plan_table.cc)
target_link_libraries(plan_table PRIVATE unstick_bench_shapes absl::flags_parse)

add_executable(delta_speed delta_speed.cc)
target_link_libraries(delta_speed PRIVATE unstick_kernels unstick_base)
