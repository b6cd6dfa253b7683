add_library(unstick_client STATIC
    cpp/connection.cc cpp/heartbeat.cc cpp/mismatch.cc cpp/publisher.cc
    cpp/subscriber.cc cpp/tensor.cc)
add_library(unstick::client ALIAS unstick_client)
target_link_libraries(unstick_client
    PUBLIC unstick_gpu unstick_proto PRIVATE unstick_grpc)
target_compile_features(unstick_client PUBLIC cxx_std_20)

add_library(unstick_cli STATIC
    cli/checkpoint_doctor.cc cli/checkpoint_sink.cc cli/checkpoint_text.cc
    cli/comparison.cc cli/console.cc cli/device.cc cli/doctor.cc cli/engines.cc
    cli/float_checkpoint.cc cli/forecast.cc cli/gpu_doctor/bandwidth.cc
    cli/gpu_doctor/cards.cc cli/gpu_doctor/finding.cc cli/gpu_doctor/gpu_doctor.cc
    cli/gpu_doctor/network.cc cli/inspect.cc cli/json_output.cc cli/runs.cc cli/save.cc
    cli/stats.cc cli/stats_csv.cc cli/stats_json.cc cli/stats_text.cc
    cli/sticking_text.cc cli/table.cc cli/text_output.cc cli/transfer.cc)
target_link_libraries(unstick_cli
    PUBLIC unstick_client unstick_checkpoint unstick_figures
    PRIVATE nlohmann_json::nlohmann_json)

add_library(unstick_engine_link STATIC
    engine_link/checksums.cc engine_link/choose_gpu.cc
    engine_link/engine_link_process.cc engine_link/sender.cc)
target_link_libraries(unstick_engine_link
    PUBLIC unstick_client unstick_engine_link_proto PRIVATE OpenSSL::Crypto)

add_library(unstick_kernels_c SHARED c/unstick_kernels.cc)
target_link_libraries(unstick_kernels_c PRIVATE unstick_gpu unstick_model)
set_target_properties(unstick_kernels_c PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_options(unstick_kernels_c PRIVATE LINKER:--exclude-libs,ALL)

# The Python package's built parts go beside its sources, except for a wheel. The
# distribution's protoc is old, so its output loads with any current protobuf runtime.
if(SKBUILD)
  set(python ${CMAKE_CURRENT_BINARY_DIR}/python)
  file(MAKE_DIRECTORY ${python}/unstick)
else()
  set(python ${CMAKE_CURRENT_SOURCE_DIR}/python)
endif()
set(package ${python}/unstick)
set(protos ${PROJECT_SOURCE_DIR}/proto)
set(sources model.proto engines.proto weights.proto control.proto stats.proto)
list(TRANSFORM sources PREPEND ${protos}/unstick/v1/)
add_custom_command(
    OUTPUT ${package}/v1/model_pb2.py ${package}/v1/weights_pb2.py
           ${package}/v1/control_pb2.py ${package}/v1/engines_pb2.py
           ${package}/v1/stats_pb2.py
    COMMAND protobuf::protoc -I ${protos} --python_out ${python} ${sources}
    DEPENDS ${sources})
add_custom_command(
    OUTPUT ${package}/libunstick_kernels_c.so
    # Removed first, since a running trainer may have the old one mapped.
    COMMAND ${CMAKE_COMMAND} -E rm -f ${package}/libunstick_kernels_c.so
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:unstick_kernels_c> ${package}
    DEPENDS unstick_kernels_c)
add_custom_target(unstick_python ALL
    DEPENDS ${package}/v1/model_pb2.py ${package}/libunstick_kernels_c.so)
