add_library(unstick_checkpoint STATIC
    folder.cc model_config.cc reader.cc record.cc round.cc safetensors.cc
    staged_output.cc terms.cc transpose.cc widen.cc writer.cc)
target_link_libraries(unstick_checkpoint
    PUBLIC unstick_model PRIVATE unstick_proto nlohmann_json::nlohmann_json)
