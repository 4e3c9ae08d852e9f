cmake_minimum_required(VERSION 3.18)
project(mlp LANGUAGES CXX)

find_package(sol REQUIRED COMPONENTS sdk)
sol_add_plugin(sol_framework_mlp mlp.cpp)
target_link_libraries(sol_framework_mlp PRIVATE sol::sdk)
