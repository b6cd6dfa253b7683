# Preloaded into the processes under test; see docs/faults.md.
add_library(fault_points MODULE fault_points.cc)
set_target_properties(fault_points PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
