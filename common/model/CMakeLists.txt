add_library(unstick_model STATIC
    cells.cc definition.cc exponents.cc fp8.cc geometry.cc layout.cc load_plan.cc names.cc
    placement.cc shard_plan.cc routes.cc saved_model.cc schedule.cc selection.cc ties.cc tiling.cc
    verdict.cc)
target_link_libraries(unstick_model
    PUBLIC unstick_base unstick_kernels absl::flat_hash_map absl::flat_hash_set
    PRIVATE PkgConfig::xxhash)
