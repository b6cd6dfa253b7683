add_library(unstick_access STATIC
    acceptor.cc certificate.cc gate.cc local_user.cc options.cc tokens.cc)
target_link_libraries(unstick_access
    PUBLIC unstick_base OpenSSL::SSL PRIVATE absl::cleanup spdlog::spdlog)
