add_subdirectory(access)
add_subdirectory(web)

add_library(unstick_bridge STATIC
    coordinator/assembly.cc coordinator/restorer.cc
    coordinator/member_session.cc coordinator/cluster.cc
    coordinator/coordinator.cc coordinator/leasing.cc
    coordinator/subscriber_session.cc coordinator/holdings.cc coordinator/lag.cc
    coordinator/identity.cc coordinator/disk_survey.cc coordinator/ledger_file.cc
    coordinator/lifetimes.cc coordinator/pins.cc coordinator/usage.cc
    coordinator/launch.cc coordinator/ledger.cc coordinator/run.cc
    coordinator/rank_session.cc coordinator/sqlite.cc coordinator/subscribers.cc
    device/choose_device.cc device/cpu_device.cc device/cuda_device.cc
    device/device.cc device/host_memory.cc device/staging.cc
    disk/disk_store.cc disk/run_queues.cc disk/weights_dir.cc disk/weights_file.cc
    engines/adapter.cc engines/adapter_base.cc
    engines/driver.cc engines/engine_server.cc engines/fleet.cc
    engines/folder_route.cc engines/http.cc engines/leased_update.cc
    engines/name_map.cc engines/quantization.cc
    engines/plugin_route.cc engines/policy.cc engines/reports.cc engines/spec.cc
    engines/status_board.cc engines/turns.cc engines/url.cc
    engines/version_folders.cc engines/vllm.cc
    engines/sglang.cc engines/sglang_pause.cc engines/api_keys.cc
    engines/stock/dialects.cc engines/stock/group.cc engines/stock/nccl_route.cc
    relay/duties.cc relay/order_task.cc relay/loans.cc relay/local_weights.cc
    relay/piece_relay.cc relay/relay.cc relay/subscriptions.cc relay/traffic.cc
    rounds/compiled_schedule.cc rounds/ending.cc rounds/generations.cc
    rounds/round_watch.cc rounds/rounds.cc rounds/starting.cc
    server/cluster_service.cc server/call_guard.cc server/grpc_server.cc server/host.cc
    server/local_channel.cc server/options.cc server/remote_channel.cc server/server.cc
    server/socket_paths.cc server/stats_service.cc
    server/tls_credentials.cc
    sidecar/buffer_server.cc sidecar/delivery.cc sidecar/delta_source.cc
    sidecar/inbox.cc sidecar/lease.cc sidecar/master_file.cc
    sidecar/membership.cc sidecar/publish_session.cc sidecar/scale_writer.cc sidecar/sidecar.cc
    sidecar/slices.cc sidecar/storage.cc sidecar/subscribe_session.cc
    sidecar/subscribe_leases.cc sidecar/subscribe_load.cc sidecar/load_checks.cc
    sidecar/descriptions.cc sidecar/staged_load.cc sidecar/stored_slices.cc
    sidecar/weight_budget.cc sidecar/weight_pool.cc sidecar/weight_store.cc
    stats/backlog.cc stats/history.cc stats/local_api.cc stats/mismatch_alarm.cc
    stats/mismatch_recorder.cc stats/records.cc stats/retention.cc stats/statistics.cc
    stats/server_alarms.cc
    stats/sticking_alarms.cc stats/sticking_recorder.cc stats/sync_alarms.cc
    stats/tracker.cc stats/waits.cc
    transport/buckets.cc transport/gloo_communicator.cc transport/link.cc
    transport/link_process.cc transport/links.cc
    transport/nccl_communicator.cc)
target_link_libraries(unstick_bridge
    PUBLIC unstick_access unstick_gpu unstick_figures unstick_sticking_records_proto
           spdlog::spdlog
    PRIVATE unstick_grpc gRPC::grpc gRPC::grpc++_reflection SQLite::SQLite3 ${GLOO}
            unstick_checkpoint unstick_stock absl::cleanup nlohmann_json::nlohmann_json
            PkgConfig::httplib PkgConfig::xxhash re2::re2 unstick_web
            unstick_weights_file_proto)

# What the nccl route needs that knows nothing of HTTP or the coordinator.
add_library(unstick_stock STATIC
    engines/stock/batches.cc engines/stock/engine_link.cc
    engines/stock/evidence.cc engines/stock/parameters.cc
    engines/stock/recipes.cc engines/stock/store_protocol.cc
    engines/stock/store_server.cc)
target_link_libraries(unstick_stock PUBLIC unstick_model unstick_engine_link_proto)
