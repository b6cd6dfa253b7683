add_library(unstick_bridge STATIC
    coordinator/coordinator.cc coordinator/launch.cc coordinator/ledger.cc
    coordinator/run.cc coordinator/sqlite.cc coordinator/subscribers.cc
    device/cpu_device.cc
    server/control.cc server/grpc_server.cc server/server.cc
    server/socket_paths.cc
    sidecar/buffer_server.cc sidecar/publish_session.cc sidecar/slices.cc
    sidecar/storage.cc sidecar/subscribe_session.cc sidecar/weight_store.cc)
target_link_libraries(unstick_bridge
    PUBLIC unstick_proto spdlog::spdlog
    PRIVATE unstick_grpc gRPC::grpc++_reflection SQLite::SQLite3)
