add_executable(unstick flags.cc main.cc)
target_link_libraries(unstick PRIVATE unstick_bridge unstick_cli CLI11::CLI11)
