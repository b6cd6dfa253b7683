# The C++ client, as the Python tests of this folder drive it.
add_executable(remote_client remote_client.cc)
target_link_libraries(remote_client PRIVATE unstick::client nlohmann_json::nlohmann_json)
if(NOT UNSTICK_SANITIZE)
  target_compile_options(remote_client PRIVATE -O0)  # It compiles longer than it runs.
endif()
set_target_properties(remote_client PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
