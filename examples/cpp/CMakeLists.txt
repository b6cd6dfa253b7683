# A project of its own, which uses an installed Unstick. See docs/install.md.
cmake_minimum_required(VERSION 3.25)
project(publish_and_load LANGUAGES CXX)

find_package(unstick REQUIRED)

add_executable(publish_and_load publish_and_load.cc)
target_link_libraries(publish_and_load PRIVATE unstick::client)
