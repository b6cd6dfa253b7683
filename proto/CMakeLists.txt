set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# The headers are outputs too, or a build after a change would leave stale objects.
foreach(name model engines weights control cluster link stats)
  set(stem ${generated}/unstick/v1/${name})
  list(APPEND protos unstick/v1/${name}.proto)
  list(APPEND messages ${stem}.pb.cc ${stem}.pb.h)
endforeach()
foreach(name weights control cluster stats)
  set(stem ${generated}/unstick/v1/${name})
  list(APPEND services ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
endforeach()
list(TRANSFORM protos PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)

add_custom_command(
    OUTPUT ${messages} ${services}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out ${generated} --grpc_out ${generated}
            --grpc_opt=additional_header_includes=proto/request_size.h
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${protos}
    DEPENDS ${protos})

# Messages and services are apart, so that few files see gRPC's headers.
add_library(unstick_proto STATIC
    convert.cc convert_cluster.cc engine_words.cc ${messages})
target_include_directories(unstick_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(unstick_proto PUBLIC unstick_model protobuf::libprotobuf)

add_library(unstick_grpc STATIC grpc_channel.cc request_size.cc ${services})
target_link_libraries(unstick_grpc PUBLIC unstick_proto gRPC::grpc++)

# A library of one file's messages, which few sources need.
function(unstick_add_proto name)
  set(source ${generated}/unstick/v1/${name}.pb.cc ${generated}/unstick/v1/${name}.pb.h)
  add_custom_command(
      OUTPUT ${source}
      COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated}
              ${CMAKE_CURRENT_SOURCE_DIR}/unstick/v1/${name}.proto
      DEPENDS unstick/v1/${name}.proto)
  add_library(unstick_${name}_proto STATIC ${source})
  target_include_directories(unstick_${name}_proto SYSTEM PUBLIC
      $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(unstick_${name}_proto PUBLIC protobuf::libprotobuf)
endfunction()

unstick_add_proto(engine_link)
unstick_add_proto(mismatch_sums)
unstick_add_proto(sticking_records)
target_link_libraries(unstick_sticking_records_proto PUBLIC unstick_proto)
unstick_add_proto(weights_file)
target_link_libraries(unstick_weights_file_proto PUBLIC unstick_proto)
