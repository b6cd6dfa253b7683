add_executable(unstick
    access_flags.cc checkpoint_commands.cc client_flags.cc config_file.cc control_commands.cc
    diagnosis_commands.cc engine_flags.cc flag_types.cc flags.cc main.cc
    server_log.cc service_flags.cc settings.cc stats_flags.cc)
target_link_libraries(unstick PRIVATE unstick_bridge unstick_cli unstick_engine_link CLI11::CLI11
    absl::synchronization gRPC::gpr tomlplusplus::tomlplusplus)
target_compile_options(unstick PRIVATE ${UNSTICK_COLD_CODE})
