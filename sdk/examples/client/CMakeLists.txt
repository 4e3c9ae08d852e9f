cmake_minimum_required(VERSION 3.18)
project(classifier LANGUAGES CXX)

find_package(sol REQUIRED)
add_executable(classifier classifier.cpp)
target_compile_features(classifier PRIVATE cxx_std_17)
target_link_libraries(classifier PRIVATE sol::client)
