# Chart.js and its licence come from the distribution's libjs-chart.js.
configure_file(${CHART_JS} chart.min.js COPYONLY)
configure_file(${CHART_JS_LICENSE} chart-license.txt COPYONLY)

set(assets
    alarms.js charts.js dom.js format.js holders.js icon.svg index.html main.js
    plot.js style.css summary.js)
list(TRANSFORM assets PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/page/)
list(APPEND assets
    ${CMAKE_CURRENT_BINARY_DIR}/chart.min.js
    ${CMAKE_CURRENT_BINARY_DIR}/chart-license.txt)
add_custom_command(OUTPUT assets.cc
    COMMAND ${CMAKE_COMMAND} "-DFILES=${assets}" -DOUTPUT=assets.cc
            -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
    DEPENDS ${assets} embed.cmake
    VERBATIM)

add_library(unstick_web STATIC
    connection.cc history.cc metrics.cc routes.cc snapshot.cc web_server.cc
    ${CMAKE_CURRENT_BINARY_DIR}/assets.cc)
target_link_libraries(unstick_web
    PUBLIC unstick_access unstick_proto
    PRIVATE unstick_figures PkgConfig::httplib PkgConfig::prometheus)
