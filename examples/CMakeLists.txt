add_executable(publish_and_load cpp/publish_and_load.cc)
target_link_libraries(publish_and_load PRIVATE unstick::client)
set_target_properties(publish_and_load PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
