add_library(unstick_checkpoint STATIC
    folder.cc model_config.cc reader.cc round.cc safetensors.cc
    staged_output.cc writer.cc)
target_link_libraries(unstick_checkpoint
    PUBLIC unstick_model PRIVATE nlohmann_json::nlohmann_json)
