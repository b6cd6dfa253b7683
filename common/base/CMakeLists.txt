add_library(unstick_base STATIC
    address.cc child.cc credentials.cc file.cc library.cc process.cc text.cc
    unix_socket.cc)
# Headers under common/ are named without it, as they are installed: "base/status.h".
target_include_directories(unstick_base PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/common>)
target_link_libraries(unstick_base PUBLIC
    absl::status absl::statusor absl::strings fmt::fmt Threads::Threads
    ${CMAKE_DL_LIBS})
