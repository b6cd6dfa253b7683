add_library(unstick_figures STATIC
    grid_watch.cc lineage.cc mismatch.cc named.cc parts.cc sample.cc small_update.cc
    sticking.cc)
target_link_libraries(unstick_figures
    PUBLIC unstick_proto unstick_mismatch_sums_proto)
