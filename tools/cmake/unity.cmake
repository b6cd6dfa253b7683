# Compiles a target's sources of one folder together. Most of a file's time goes
# to the same headers, so this is several times faster from scratch.
option(UNSTICK_UNITY "Compile each folder as one unit" ON)

function(unstick_unite directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    # Highway compiles a file by including it again.
    if(target MATCHES "^unstick_kernels")
      continue()
    endif()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cc$")
    # The messages' generated code has the same static names in each file.
    list(FILTER sources EXCLUDE REGEX "/[a-z_]+\\.pb\\.cc$")
    foreach(source ${sources})
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${directory})
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
          PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(child ${children})
    unstick_unite(${child})
  endforeach()
endfunction()

if(UNSTICK_UNITY)
  unstick_unite(${PROJECT_SOURCE_DIR})
endif()
