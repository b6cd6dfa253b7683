add_library(unstick_model STATIC
    definition.cc layout.cc names.cc plan.cc selection.cc ties.cc tiling.cc
    verdict.cc)
target_link_libraries(unstick_model
    PUBLIC unstick_base unstick_kernels absl::flat_hash_map
    PRIVATE PkgConfig::xxhash)
