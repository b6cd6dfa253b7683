# What `cmake --install` puts in a prefix, or for pip, in the Python package.

# The notices of what is embedded. tools/collect-notices adds those of libraries.
set(notices ${PROJECT_BINARY_DIR}/notices)
configure_file(${CHART_JS_LICENSE} ${notices}/chart.js.txt COPYONLY)

# Libraries outside the loader's own folders are still found afterwards.
set_target_properties(unstick unstick_kernels_c PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS unstick DESTINATION unstick/bin)
  install(TARGETS unstick_kernels_c DESTINATION unstick)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/clients/python/unstick/v1 ${notices}
      DESTINATION unstick)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS unstick)
install(FILES LICENSE TYPE DOC)
install(DIRECTORY ${notices} TYPE DOC)

# They are static, so a program needs each library that the client links to.
function(unstick_install_library target)
  get_target_property(done ${target} UNSTICK_INSTALLED)
  if(done)
    return()
  endif()
  string(REGEX REPLACE "^unstick_" "" name ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} UNSTICK_INSTALLED ON)
  install(TARGETS ${target} EXPORT unstick
      INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${CMAKE_INSTALL_INCLUDEDIR}/unstick)
  get_target_property(libraries ${target} LINK_LIBRARIES)
  list(FILTER libraries INCLUDE REGEX "^unstick_")
  foreach(library ${libraries})
    unstick_install_library(${library})
  endforeach()
endfunction()
unstick_install_library(unstick_client)

configure_file(tools/cmake/install_headers.cmake.in install_headers.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/install_headers.cmake)

set(folder ${CMAKE_INSTALL_LIBDIR}/cmake/unstick)
install(EXPORT unstick NAMESPACE unstick:: FILE unstick-targets.cmake DESTINATION ${folder})
write_basic_package_version_file(unstick-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES tools/cmake/unstick-config.cmake ${PROJECT_BINARY_DIR}/unstick-config-version.cmake
    DESTINATION ${folder})
