# Preloaded into the processes under test; see docs/faults.md.
add_library(fault_points MODULE fault_points.cc synced_files.cc)
target_link_libraries(fault_points PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(fault_points PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
